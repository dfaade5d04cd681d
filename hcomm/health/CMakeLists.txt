hcclx_library(hcclx_health
  SOURCES call_mismatch.cc comm_health.cc comm_health_reports.cc comm_health_stalls.cc describe.cc
    diagnosis.cc failure_state.cc health.proto history.cc stall_timer.cc wait_chain.cc
  LIBRARIES hcclx_bootstrap hcclx_fault)
hcclx_generate_protobuf(hcclx_health)

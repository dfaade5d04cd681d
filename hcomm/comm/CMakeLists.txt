hcclx_library(hcclx_comm
  SOURCES call_batch.cc captured_call.cc collective_queue.cc comm_resources.cc communicator.cc
    communicator_calls.cc communicator_recovery.cc lifecycle.cc p2p_queue.cc planner.cc
    prepared_call.cc
  LIBRARIES hcclx_control hcclx_executor hcclx_trace)

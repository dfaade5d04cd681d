hcclx_library(hcclx_comm
  SOURCES buffers.cc call_batch.cc comm_resources.cc communicator.cc
    communicator_calls.cc lifecycle.cc p2p_queue.cc
    planner.cc
  LIBRARIES hcclx_control hcclx_executor hcclx_trace)

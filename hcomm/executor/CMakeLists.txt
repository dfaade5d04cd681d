hcclx_library(hcclx_executor
  SOURCES executor.cc plan.cc
  LIBRARIES hcclx_device hcclx_schedule)

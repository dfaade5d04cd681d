hcclx_library(hcclx_context
  SOURCES context.cc context_manager.cc visible_devices.cc
  LIBRARIES hcclx_config hcclx_device hcclx_fault)

hcclx_library(hcclx_fault
  SOURCES fault_injector.cc fault_settings.cc oom_injection.cc
  LIBRARIES hcclx_types)

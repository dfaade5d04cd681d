hcclx_library(hcclx_types
  SOURCES call.cc data_type.cc
  LIBRARIES hcclx_base)

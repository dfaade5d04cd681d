hcclx_library(hcclx_graph
  SOURCES fusion_planner.cc hcom_world.cc
  LIBRARIES hcclx_comm)

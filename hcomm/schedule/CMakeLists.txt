hcclx_library(hcclx_schedule
  SOURCES algorithms.cc rounds.cc schedule.cc selector.cc topology.cc verify/checker.cc
    verify/simulation.cc
  LIBRARIES hcclx_config)

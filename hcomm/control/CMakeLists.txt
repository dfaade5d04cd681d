hcclx_library(hcclx_control
  SOURCES comm_registry.cc control_connections.cc control_service.cc heartbeat_ring.cc
    host_barrier.cc short_connections.cc shrinker.cc socket_closer.cc stall_prober.cc
  LIBRARIES hcclx_health)

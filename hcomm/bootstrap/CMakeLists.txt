hcclx_library(hcclx_bootstrap
  SOURCES host_address.cc identity.cc job_id.cc launcher.cc member.cc rank_table.cc
    rank_table_builder.cc rank_table_formats.cc rendezvous.cc rendezvous.proto rendezvous_client.cc
    rendezvous_server.cc rendezvous_spec.cc rendezvous_tree.cc
  LIBRARIES hcclx_context hcclx_transport protobuf::libprotobuf-lite)
hcclx_generate_protobuf(hcclx_bootstrap)

add_library(hcomm SHARED
  acl_capture.cc acl_device.cc acl_event.cc acl_host_memory.cc acl_init.cc acl_memory.cc
  acl_prof.cc acl_sharing.cc acl_stream.cc boundary.cc checks.cc
  error_report.cc hccl_collectives.cc hccl_lifecycle.cc hccl_messages.cc hccl_queries.cc
  hcclx_check.cc hcclx_context.cc hcclx_fault.cc hcclx_recovery.cc hcom_fusion.cc hcom_groups.cc
  hcom_init.cc hcom_operators.cc no_effect/hccl_memory.cc)
add_library(hcclx::hcclx ALIAS hcomm)
target_include_directories(hcomm PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_options(hcomm PRIVATE -fno-semantic-interposition -fvisibility-inlines-hidden)
target_precompile_headers(hcomm REUSE_FROM hcclx_pch)
target_link_libraries(hcomm PRIVATE hcclx_graph)
target_link_options(hcomm PRIVATE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/tools/cmake/exports.map LINKER:-z,nodelete)
set_target_properties(hcomm PROPERTIES
  EXPORT_NAME hcclx LINK_DEPENDS ${PROJECT_SOURCE_DIR}/tools/cmake/exports.map)

add_executable(puppet ${CMAKE_CURRENT_LIST_DIR}/puppet.cc)
target_link_libraries(puppet PRIVATE hcomm Threads::Threads)

add_executable(survive ${PROJECT_SOURCE_DIR}/examples/survive.c)
target_link_libraries(survive PRIVATE hcomm)

add_dependencies(sanitized_programs hcclx_cli puppet survive)

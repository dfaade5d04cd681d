hcclx_test(diagnosis_test
  SOURCES ${CMAKE_CURRENT_LIST_DIR}/diagnosis_test.cc LIBRARIES hcclx_health)

add_executable(scripted_rank ${CMAKE_CURRENT_LIST_DIR}/scripted_rank.cc)
target_link_libraries(scripted_rank PRIVATE hcomm Threads::Threads)

add_executable(survive ${PROJECT_SOURCE_DIR}/examples/survive.c)
target_link_libraries(survive PRIVATE hcomm)

add_dependencies(sanitized_programs hcclx_cli scripted_rank survive)

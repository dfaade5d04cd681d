set(here ${CMAKE_CURRENT_LIST_DIR})
hcclx_test(bootstrap_test LIBRARIES hcclx_control
  SOURCES ${here}/environment_test.cc ${here}/rank_table_test.cc ${here}/wire_test.cc)
target_compile_definitions(bootstrap_test PRIVATE TABLES="${here}/tables")

# The Python tests here start this.
add_executable(startup_rank ${here}/rank.c)
target_link_libraries(startup_rank PRIVATE hcomm Threads::Threads)
add_dependencies(sanitized_programs startup_rank)

hcclx_test(operators_test SOURCES ${CMAKE_CURRENT_LIST_DIR}/operators_test.cc
  ${CMAKE_CURRENT_LIST_DIR}/large_copies_test.cc ${CMAKE_CURRENT_LIST_DIR}/repeated_calls_test.cc
  LIBRARIES hcclx_test_support)
target_compile_definitions(operators_test PRIVATE HCCLX_HAS_UCX=$<BOOL:${HCCLX_HAS_UCX}>)
hcclx_test(communicator_test SOURCES ${CMAKE_CURRENT_LIST_DIR}/communicator_test.cc
  ${CMAKE_CURRENT_LIST_DIR}/misuse_test.cc ${CMAKE_CURRENT_LIST_DIR}/memory_safety_test.cc
  ${CMAKE_CURRENT_LIST_DIR}/messages_test.cc ${CMAKE_CURRENT_LIST_DIR}/mismatch_test.cc
  ${CMAKE_CURRENT_LIST_DIR}/numerics_test.cc ${CMAKE_CURRENT_LIST_DIR}/captured_calls_test.cc
  LIBRARIES hcclx_test_support)

add_executable(counted_calls ${CMAKE_CURRENT_LIST_DIR}/counted_calls.cc)
target_link_libraries(counted_calls PRIVATE hcomm Threads::Threads)

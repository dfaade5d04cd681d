# Ranks, calls and their expected results, for tests of the C interface.
add_library(hcclx_test_support STATIC ${CMAKE_CURRENT_LIST_DIR}/job.cc
  ${CMAKE_CURRENT_LIST_DIR}/reference.cc ${CMAKE_CURRENT_LIST_DIR}/checked_call.cc)
target_include_directories(hcclx_test_support PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(hcclx_test_support PUBLIC hcomm GTest::gtest)
target_precompile_headers(hcclx_test_support REUSE_FROM hcclx_test_pch)
# Every rank recomputes every expected sum, and sanitizers would only make that slow.
set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/reference.cc
  PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all" SKIP_PRECOMPILE_HEADERS ON)

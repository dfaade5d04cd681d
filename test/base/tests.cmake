hcclx_test(backoff_test SOURCES ${CMAKE_CURRENT_LIST_DIR}/backoff_test.cc LIBRARIES hcclx_core)

hcclx_test(backoff_test SOURCES ${CMAKE_CURRENT_LIST_DIR}/backoff_test.cc LIBRARIES hcclx_base)
hcclx_test(cpu_quota_test SOURCES ${CMAKE_CURRENT_LIST_DIR}/cpu_quota_test.cc LIBRARIES hcclx_base)

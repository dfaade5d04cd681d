hcclx_test(reduce_test SOURCES ${CMAKE_CURRENT_LIST_DIR}/reduce_test.cc LIBRARIES hcclx_device hcclx_types)

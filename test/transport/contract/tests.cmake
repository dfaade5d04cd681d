hcclx_test(link_contract_test SOURCES ${CMAKE_CURRENT_LIST_DIR}/link_contract_test.cc
  ${CMAKE_CURRENT_LIST_DIR}/sender_copy_test.cc ${CMAKE_CURRENT_LIST_DIR}/congestion_test.cc
  LIBRARIES hcclx_transport)
if(HCCLX_HAS_UCX)
  target_sources(link_contract_test PRIVATE ${CMAKE_CURRENT_LIST_DIR}/ucx_test.cc)
  target_include_directories(link_contract_test SYSTEM PRIVATE ${UCX_INCLUDE_DIR})
endif()

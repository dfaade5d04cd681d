# Runs the CUDA code on a simulated driver. tools/gpu-check runs the same programs on a real one.
if(NOT hcclx_has_cuda)
  return()
endif()

set(simulator ${CMAKE_CURRENT_LIST_DIR}/simulator)
add_library(simulated_cuda SHARED
  ${simulator}/driver.cc ${simulator}/kernels.cc ${simulator}/memory.cc ${simulator}/runtime.cc)
target_include_directories(simulated_cuda PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(simulated_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
set_target_properties(simulated_cuda PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulated-cuda)
set_source_files_properties(${simulator}/kernels.cc
  PROPERTIES COMPILE_OPTIONS "-O1;-fno-sanitize=address,thread;-Wno-unknown-pragmas")

hcclx_test(cuda_test SOURCES ${CMAKE_CURRENT_LIST_DIR}/cuda_test.cc
  ${CMAKE_CURRENT_LIST_DIR}/faults_test.cc ${CMAKE_CURRENT_LIST_DIR}/memory_test.cc
  LIBRARIES hcclx_test_support ${CMAKE_DL_LIBS})
target_include_directories(cuda_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
add_dependencies(cuda_test simulated_cuda)

# Left out: what counts the host's memory, and 4 GiB through kernels that run on one core.
add_test(NAME operators_on_cuda COMMAND operators_test --gtest_filter=-*BeyondTheLargestInt)
add_test(NAME acl_on_cuda COMMAND acl_test)
add_test(NAME communicator_on_cuda COMMAND communicator_test --gtest_filter=-Cost.*)
set_tests_properties(cuda_test operators_on_cuda acl_on_cuda communicator_on_cuda PROPERTIES TIMEOUT 900 ENVIRONMENT
  "HCCL_SOCKET_IFNAME=lo;HCCLX_DEVICE=cuda;LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/simulated-cuda")

# Adds the CUDA device to hcclx_device if a toolkit works here. Only its headers and compiler are used:
# the driver is opened at run time.
set(HCCLX_CUDA AUTO CACHE STRING "Build the CUDA device: ON, OFF, or AUTO for if nvcc works")
set(HCCLX_CUDA_CODE "" CACHE STRING "GPUs that get machine code, such as sm_80,sm_90; empty for all")

set(hcclx_has_cuda OFF)
if(NOT HCCLX_CUDA STREQUAL "OFF")
  find_package(CUDAToolkit 12.0 QUIET)
  if(CUDAToolkit_FOUND)
    # This fails if nvcc refuses the system's C++ compiler.
    execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -E -x cu /dev/null
      RESULT_VARIABLE nvcc_failed OUTPUT_QUIET ERROR_VARIABLE nvcc_error)
    if(NOT nvcc_failed)
      set(hcclx_has_cuda ON)
    endif()
  endif()
  if(NOT hcclx_has_cuda AND NOT HCCLX_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "HCCLX_CUDA is on, but no nvcc of CUDA 12 or later works. Put one on PATH, "
      "or set CUDAToolkit_ROOT.\n${nvcc_error}")
  endif()
endif()
message(STATUS "hcclx CUDA device: ${hcclx_has_cuda}")

if(NOT hcclx_has_cuda)
  target_sources(hcclx_device PRIVATE cuda/no_cuda.cc)
  return()
endif()

# Only a driver as new as nvcc can compile for the others. Each of these serves its whole generation.
set(cuda_code ${HCCLX_CUDA_CODE})
if(NOT cuda_code)
  set(cuda_code sm_75,sm_80,sm_90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    string(APPEND cuda_code ,sm_100,sm_120)
  endif()
endif()

set(cuda_dir ${PROJECT_SOURCE_DIR}/device/cuda)
set(kernel_image ${CMAKE_CURRENT_BINARY_DIR}/kernel_image)
add_custom_command(OUTPUT ${kernel_image}.c
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --fatbin -std=c++17 -Xfatbin -compress-all
    -arch=compute_75 -code=compute_75,${cuda_code}
    -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include ${cuda_dir}/kernel.cu -o ${kernel_image}
  COMMAND ${CUDAToolkit_BIN_DIR}/bin2c --const --type longlong --name hcclx_kernel_image
    ${kernel_image} > ${kernel_image}.c
  DEPENDS ${cuda_dir}/kernel.cu ${cuda_dir}/kernel.h
  COMMENT "Compiling the CUDA kernels")
set_source_files_properties(${kernel_image}.c
  PROPERTIES SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
set_source_files_properties(${cuda_dir}/cuda_gpu.cc ${cuda_dir}/driver.cc
  PROPERTIES INCLUDE_DIRECTORIES "${CUDAToolkit_INCLUDE_DIRS}")
target_sources(hcclx_device PRIVATE ${cuda_dir}/cuda_gpu.cc ${cuda_dir}/driver.cc ${kernel_image}.c)
target_link_libraries(hcclx_device PUBLIC ${CMAKE_DL_LIBS})

cmake_minimum_required(VERSION 3.25)
project(hcclx VERSION 0.1.0 LANGUAGES C CXX
  DESCRIPTION "An independent runtime for programs written against the HCCL and ACL C interfaces")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
if(PROJECT_IS_TOP_LEVEL)
  option(BUILD_TESTING "Build the tests and benchmarks" ON)
elseif(NOT CMAKE_BUILD_TYPE)
  add_compile_options(-O2)  # A parent that chose no build type still wants a fast library.
endif()
option(HCCLX_TORCH "Build the backend for the PyTorch that Python_EXECUTABLE has" OFF)
set(HCCLX_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib64)
set(CMAKE_INSTALL_RPATH $ORIGIN/../lib64)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)  # A build can be taken to a machine that has a GPU.
# -fPIC for programs too, so that they share the library's precompiled header.
add_compile_options(-fPIC -Wall -Wextra -Wno-missing-field-initializers)
set(CMAKE_POSITION_INDEPENDENT_CODE OFF)
if(HCCLX_SANITIZE)
  # -Og with line tables alone compiles fastest of the settings at which the tests still run briskly.
  add_compile_options(-fsanitize=${HCCLX_SANITIZE} -fno-sanitize-recover=all -Og -g1
    -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${HCCLX_SANITIZE})
else()
  # The kernels are unrolled by hand. -O3 would only clone their loops, at length.
  set_source_files_properties(hcomm/executor/reduce.cc
    PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
endif()

# conda's PyTorch brings an abseil and a protoc that do not fit the system's compiler and Protobuf.
set(conda "$ENV{CONDA_PREFIX}")
cmake_path(IS_PREFIX conda "${CMAKE_CXX_COMPILER}" conda_compiles)
if(conda AND NOT conda_compiles)
  list(APPEND CMAKE_IGNORE_PREFIX_PATH ${conda})
  list(APPEND CMAKE_IGNORE_PATH ${conda}/bin)
endif()

find_package(Threads REQUIRED)
find_package(absl REQUIRED)
find_package(Boost 1.74 REQUIRED)
find_package(hwy REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Protobuf REQUIRED)
find_path(SODIUM_INCLUDE_DIR sodium.h REQUIRED)
find_library(SODIUM_LIBRARY sodium REQUIRED)

include(tools/cmake/precompiled.cmake)
hcclx_precompile(hcclx_pch)

# Everything below the C interface. Unit tests link it directly.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS base/*.cc hcomm/*.cc hcomm/*.proto transport/*.cc)
list(FILTER core_sources EXCLUDE REGEX "/hcomm/api/[^/]*$|/transport/device/(cuda/[^/]*|no_cuda.cc)$")
add_library(hcclx_core STATIC ${core_sources})
if(core_sources MATCHES "\\.proto")
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/generated)
  protobuf_generate(TARGET hcclx_core PROTOC_OUT_DIR ${PROJECT_BINARY_DIR}/generated)
endif()
target_include_directories(hcclx_core PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(hcclx_core SYSTEM PUBLIC ${PROJECT_BINARY_DIR}/generated)
target_include_directories(hcclx_core SYSTEM PRIVATE ${SODIUM_INCLUDE_DIR})
target_compile_options(hcclx_core PRIVATE -fvisibility=hidden)
target_precompile_headers(hcclx_core REUSE_FROM hcclx_pch)
target_link_libraries(hcclx_core PUBLIC
  absl::flat_hash_map absl::status absl::statusor absl::strings absl::str_format Boost::headers
  hwy::hwy nlohmann_json::nlohmann_json protobuf::libprotobuf-lite Threads::Threads ${SODIUM_LIBRARY})
include(tools/cmake/cuda.cmake)

file(GLOB api_sources CONFIGURE_DEPENDS hcomm/api/*.cc)
add_library(hcomm SHARED ${api_sources})
add_library(hcclx::hcclx ALIAS hcomm)
target_include_directories(hcomm PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_options(hcomm PRIVATE -fno-semantic-interposition -fvisibility-inlines-hidden)
target_precompile_headers(hcomm REUSE_FROM hcclx_pch)
target_link_libraries(hcomm PRIVATE hcclx_core)
target_link_options(hcomm PRIVATE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/tools/cmake/exports.map LINKER:-z,nodelete)
set_target_properties(hcomm PROPERTIES
  EXPORT_NAME hcclx LINK_DEPENDS ${PROJECT_SOURCE_DIR}/tools/cmake/exports.map)

add_subdirectory(plugin/ge)
add_subdirectory(tools/hcclx)
if(HCCLX_TORCH)
  add_subdirectory(plugin/torch)
endif()
include(tools/cmake/install.cmake)

if(PROJECT_IS_TOP_LEVEL AND BUILD_TESTING)
  enable_testing()
  add_subdirectory(bench)
  add_subdirectory(test)
endif()

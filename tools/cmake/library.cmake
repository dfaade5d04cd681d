# Parsing these headers is over half of the time that a typical file takes to compile. Our own
# headers stay out, so that editing one rebuilds only its users.
set(HCCLX_COMMON_HEADERS
  <algorithm> <array> <atomic> <chrono> <condition_variable> <deque> <functional> <map> <memory>
  <mutex> <optional> <set> <span> <string> <thread> <unordered_map> <vector>
  <absl/status/statusor.h> <absl/strings/str_cat.h> <absl/strings/str_format.h>
  <absl/strings/str_join.h> <absl/strings/str_split.h>)

# hcclx_precompile(NAME [HEADER...]) makes a target for target_precompile_headers(REUSE_FROM).
function(hcclx_precompile name)
  file(CONFIGURE OUTPUT ${name}.cc CONTENT "")
  add_library(${name} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc)
  target_include_directories(${name} SYSTEM PRIVATE
    $<TARGET_PROPERTY:absl::status,INTERFACE_INCLUDE_DIRECTORIES>)
  target_precompile_headers(${name} PRIVATE ${HCCLX_COMMON_HEADERS} ${ARGN})
endfunction()

# hcclx_library(NAME SOURCES ... LIBRARIES ...) builds one folder of the core.
function(hcclx_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_library(${name} STATIC ${arg_SOURCES})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_compile_options(${name} PRIVATE -fvisibility=hidden)
  target_precompile_headers(${name} REUSE_FROM hcclx_pch)
  target_link_libraries(${name} PUBLIC ${arg_LIBRARIES})
endfunction()

# Compiles a library's .proto file. Its header is included by the same path as its neighbours.
function(hcclx_generate_protobuf name)
  file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/generated/${folder})
  protobuf_generate(TARGET ${name} PROTOC_OUT_DIR ${PROJECT_BINARY_DIR}/generated/${folder})
  target_include_directories(${name} SYSTEM PUBLIC ${PROJECT_BINARY_DIR}/generated)
endfunction()

find_package(CLI11 REQUIRED)

# Collectives go through hcomm. hcclx_core is here only for code that keeps no state, such as rank
# tables and schedules: anything else would be a second runtime.
file(GLOB cli_sources CONFIGURE_DEPENDS *.cc)
add_executable(hcclx_cli ${cli_sources})
set_target_properties(hcclx_cli PROPERTIES OUTPUT_NAME hcclx)
hcclx_precompile(hcclx_cli_pch <nlohmann/json.hpp>)
target_link_libraries(hcclx_cli_pch PRIVATE nlohmann_json::nlohmann_json)
target_precompile_headers(hcclx_cli REUSE_FROM hcclx_cli_pch)
target_link_libraries(hcclx_cli PRIVATE hcomm hcclx_core CLI11::CLI11)
# Optimising the flag parser would only slow the build.
set_source_files_properties(main.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS -O0 COMPILE_DEFINITIONS HCCLX_VERSION="${PROJECT_VERSION}")

# Compiling is the test.
add_library(abi_checks OBJECT ${CMAKE_CURRENT_LIST_DIR}/abi_checks.cc)
target_include_directories(abi_checks PRIVATE ${PROJECT_SOURCE_DIR}/include)

# The Python package, for the PyTorch of the interpreter Python_EXECUTABLE. The build tree holds a
# working copy in python/, for PYTHONPATH. The install component `wheel` is what pip packs.
set(CMAKE_IGNORE_PREFIX_PATH "")  # Python and PyTorch may be conda's.
set(CMAKE_IGNORE_PATH "")
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${CMAKE_COMMAND} -E env TORCH_DEVICE_BACKEND_AUTOLOAD=0 ${Python_EXECUTABLE} -c
    "import sys, torch; print(torch.__version__, torch.__path__[0], sys.prefix, sep=';', end='')"
  OUTPUT_VARIABLE facts ERROR_VARIABLE error RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "${Python_EXECUTABLE} cannot import torch. Install PyTorch first, and give "
    "pip the option --no-build-isolation.\n${error}")
endif()
list(POP_FRONT facts torch_version torch_dir python_prefix)

set(package ${PROJECT_BINARY_DIR}/python/hcclx)
Python_add_library(hcclx_torch MODULE WITH_SOABI
  group_state.cc module.cc op_queue.cc poller.cc runtime.cc thread_pool.cc)
set_target_properties(hcclx_torch PROPERTIES
  OUTPUT_NAME _backend LIBRARY_OUTPUT_DIRECTORY ${package} CXX_VISIBILITY_PRESET hidden
  INSTALL_RPATH "")  # torch is imported first, so its libraries are loaded already.
target_compile_options(hcclx_torch PRIVATE -O2)
target_include_directories(hcclx_torch PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(hcclx_torch SYSTEM PRIVATE
  ${torch_dir}/include ${torch_dir}/include/torch/csrc/api/include)
if(NOT EXISTS ${torch_dir}/include/pybind11)  # conda-forge keeps that and its own in the prefix.
  target_include_directories(hcclx_torch SYSTEM PRIVATE
    ${python_prefix}/include ${python_prefix}/include/torch/csrc/api/include)
endif()
foreach(name IN ITEMS c10 torch_cpu torch_python)
  find_library(library lib${name}.so PATHS ${torch_dir}/lib ${python_prefix}/lib
    NO_DEFAULT_PATH NO_CACHE REQUIRED)
  target_link_libraries(hcclx_torch PRIVATE ${library})
  unset(library)
endforeach()
add_dependencies(hcclx_torch hcomm)

file(CONFIGURE OUTPUT ${package}/torch_version.txt CONTENT ${torch_version})
foreach(module IN ITEMS __init__.py __main__.py _torch.py)
  configure_file(${PROJECT_SOURCE_DIR}/python/hcclx/${module} ${package} COPYONLY)
endforeach()
foreach(directory IN ITEMS bin lib64)
  file(CREATE_LINK ../../${directory} ${package}/${directory} SYMBOLIC)
endforeach()
# What pip would make of pyproject.toml, so that `import torch` finds this copy too.
file(CONFIGURE OUTPUT ${package}-${PROJECT_VERSION}.dist-info/METADATA
  CONTENT "Metadata-Version: 2.1\nName: hcclx\nVersion: ${PROJECT_VERSION}\n")
file(CONFIGURE OUTPUT ${package}-${PROJECT_VERSION}.dist-info/entry_points.txt
  CONTENT "[torch.backends]\nhcclx = hcclx._torch:register\n")

set(wheel COMPONENT wheel EXCLUDE_FROM_ALL)
install(TARGETS hcclx_torch LIBRARY DESTINATION hcclx ${wheel})
install(TARGETS hcomm LIBRARY DESTINATION hcclx/lib64 ${wheel})
install(TARGETS hcclx_cli RUNTIME DESTINATION hcclx/bin ${wheel})
install(FILES ${package}/torch_version.txt DESTINATION hcclx ${wheel})

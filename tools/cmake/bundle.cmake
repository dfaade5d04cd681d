# Copies into ${root}/deps the libraries that ${files} need and not every system has. Run by cpack
# before it packs the .tar.gz, and by tools/gpu-pack.
find_program(patchelf patchelf REQUIRED)
if(CPACK_TEMPORARY_DIRECTORY)
  set(root ${CPACK_TEMPORARY_DIRECTORY}/${CPACK_PACKAGING_INSTALL_PREFIX})
  set(files ${root}/bin/hcclx ${root}/lib64/libhcomm.so)
endif()
file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${files} RESOLVED_DEPENDENCIES_VAR libraries
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|compare_harness|dl|gcc_s|hcomm|m|pthread|rt|stdc\\+\\+)\\.so")

file(MAKE_DIRECTORY ${root}/deps)
foreach(library IN LISTS libraries)
  cmake_path(GET library FILENAME name)
  file(COPY_FILE ${library} ${root}/deps/${name})
  list(APPEND files ${root}/deps/${name})
endforeach()
# The copies need the path too: the linker does not use a library's path for those of others.
execute_process(COMMAND ${patchelf} --set-rpath $ORIGIN/../lib64:$ORIGIN/../deps ${files}
  COMMAND_ERROR_IS_FATAL ANY)

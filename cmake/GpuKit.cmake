# The target `kiln-gpu-kit`: Python's two modules for a machine that has no LLVM, and perhaps another
# version of Python. They reuse this build's libraries, and use Python's stable ABI.

include(${PROJECT_SOURCE_DIR}/cmake/Static.cmake)
set(folder ${PROJECT_BINARY_DIR}/gpu-kit/kiln)
add_custom_target(kiln-gpu-kit)

# kit_module(original libraries...) names the libraries as files, as their targets would bring the
# shared LLVM along.
function(kit_module original)
  set(module kit${original})
  get_target_property(sources ${original} SOURCES)
  nanobind_add_module(${module} NB_DOMAIN kiln NB_SUPPRESS_WARNINGS
    BACKEND_MODULE nanobind_backend STABLE_ABI_VERSION 3.11 ${sources})
  target_include_directories(${module} SYSTEM PRIVATE
    $<TARGET_PROPERTY:${original},INCLUDE_DIRECTORIES>)
  target_compile_definitions(${module} PRIVATE KILN_VERSION="${PROJECT_VERSION}")
  list(TRANSFORM ARGN REPLACE ".+" "$<TARGET_FILE:\\0>" OUTPUT_VARIABLE files)
  target_link_libraries(${module} PRIVATE ${files})
  target_link_options(${module} PRIVATE $<TARGET_PROPERTY:KilnEmulator,INTERFACE_LINK_OPTIONS>)
  set_target_properties(${module} PROPERTIES
    OUTPUT_NAME ${original} LIBRARY_OUTPUT_DIRECTORY ${folder} EXCLUDE_FROM_ALL ON
    EXPORT_COMPILE_COMMANDS OFF BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN
    INSTALL_RPATH_USE_LINK_PATH OFF UNITY_BUILD ON)
  add_dependencies(${module} ${ARGN})
  add_dependencies(kiln-gpu-kit ${module})
endfunction()

get_property(libraries GLOBAL PROPERTY KILN_LIBRARIES)
kit_module(_runtime KilnRuntime KilnEmulator)
kit_module(_compiler ${libraries} KilnRuntime KilnEmulator)
target_link_libraries(kit_compiler PRIVATE ${KILN_MLIR_LIBRARIES} ${KILN_LLD_LIBRARIES}
  ${KILN_ARCHIVE_LIBRARIES} ${protobuf})
target_link_options(kit_compiler PRIVATE ${KILN_MLIR_LINK_OPTIONS} LINKER:--exclude-libs,ALL
  $<TARGET_PROPERTY:KilnCompiler,INTERFACE_LINK_OPTIONS>)
configure_file(${protobuf} ${folder}/${protobuf_soname} COPYONLY)
configure_file(${KILN_BZIP2} ${folder}/${bzip2_soname} COPYONLY)

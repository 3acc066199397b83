# Assembles the package in build/python/kiln, or gives a wheel its two modules.
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/kiln)

nanobind_add_module(_runtime NB_DOMAIN kiln NB_SUPPRESS_WARNINGS
  Arguments.cpp DLPack.cpp Generator.cpp Launcher.cpp Runtime.cpp)
target_link_libraries(_runtime PRIVATE KilnRuntime KilnEmulator)
target_compile_definitions(_runtime PRIVATE KILN_VERSION="${PROJECT_VERSION}")

nanobind_add_module(_compiler NB_DOMAIN kiln NB_SUPPRESS_WARNINGS NOSTRIP
  Builder.cpp Compiler.cpp Request.cpp Tools.cpp)
target_link_libraries(_compiler PRIVATE KilnCommands)

set_target_properties(_runtime _compiler PROPERTIES UNITY_BUILD ON)

# Protobuf and bzip2 come along to other machines, under the names by which the module asks for them.
file(REAL_PATH ${Protobuf_LITE_LIBRARY_RELEASE} protobuf)
string(REGEX MATCH "lib[^/]*\\.so\\.[0-9]+" protobuf_soname ${protobuf})
set(bzip2_soname libbz2.so.1.0)

if(SKBUILD)
  # Other packages bring an LLVM of their own.
  target_link_options(_compiler PRIVATE ${KILN_MLIR_LINK_OPTIONS} LINKER:--exclude-libs,ALL)
  set_target_properties(_compiler PROPERTIES INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH OFF)
  install(TARGETS _runtime _compiler DESTINATION kiln)

  install(FILES ${protobuf} DESTINATION kiln RENAME ${protobuf_soname})
  file(REAL_PATH ${KILN_BZIP2} bzip2)
  install(FILES ${bzip2} DESTINATION kiln RENAME ${bzip2_soname})
  foreach(package libarchive-dev libbz2-dev liblzma-dev libprotobuf-dev libzstd-dev)
    install(FILES /usr/share/doc/${package}/copyright OPTIONAL
      DESTINATION ${SKBUILD_METADATA_DIR}/licenses RENAME ${package})
  endforeach()
  return()
endif()

include(${PROJECT_SOURCE_DIR}/cmake/GpuKit.cmake)

# Links, so that an edit to the Python source needs no build.
file(MAKE_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/kiln kiln/*.py kiln/*.pyi)
foreach(file ${files} _estimate _torch _jit language llm py.typed)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/kiln/${file}
       ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/${file} SYMBOLIC)
endforeach()

# The metadata through which torch.compile finds its backend with no `import kiln`.
set(metadata ${CMAKE_CURRENT_BINARY_DIR}/kiln_compiler-${PROJECT_VERSION}.dist-info)
file(STRINGS ${PROJECT_SOURCE_DIR}/pyproject.toml backend REGEX "^kiln = .*compile_graph")
string(REPLACE "\"" "" backend "${backend}")
file(WRITE ${metadata}/METADATA "Metadata-Version: 2.1\nName: kiln-compiler\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${metadata}/entry_points.txt "[torch_dynamo_backends]\n${backend}\n")

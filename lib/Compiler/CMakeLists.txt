kiln_library(KilnDtypes Dtypes.cpp LINK KilnRuntime)

kiln_library(KilnFiles Files.cpp Snapshot.cpp LINK KilnRuntime)

kiln_library(KilnArtifactWriter
  ArtifactWriter.cpp
  Bytecode.cpp
  LINK KilnDtypes KilnHost KilnRuntime KilnTarget
)
set_source_files_properties(ArtifactWriter.cpp Choices.cpp TuningRecords.cpp PROPERTIES
  COMPILE_DEFINITIONS KILN_VERSION="${PROJECT_VERSION}")

kiln_library(KilnCompiler
  Cache.cpp
  Calibration.cpp
  Choices.cpp
  Compilation.cpp
  Compiler.cpp
  Costs.cpp
  Definitions.cpp
  Hints.cpp
  Histogram.cpp
  Library.cpp
  PassDriver.cpp
  Pipelines.cpp
  Probe.cpp
  Raising.cpp
  Reproducer.cpp
  RuntimeImage.S
  Source.cpp
  Tuner.cpp
  TuningRecords.cpp
  Workers.cpp
  LINK KilnArtifactWriter KilnBackendCPU KilnBackendGPU KilnEmulator KilnFiles KilnGraph KilnImport
)
# The cache tells builds of the compiler apart by this hash.
target_link_options(KilnCompiler INTERFACE LINKER:--build-id=sha1)

# What `--emit shared` links to a model: the runtime, and what a C++ compiler adds to any library.
set(start_files)
foreach(name crtbeginS.o libc_nonshared.a libgcc.a crtendS.o)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=${name}
    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  list(APPEND start_files ${path})
endforeach()
set(parts KilnEmbedded KilnRuntime KilnEmulator)
list(TRANSFORM parts REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
add_custom_command(OUTPUT Runtime.o
  COMMAND ${LLVM_TOOLS_BINARY_DIR}/ld.lld --relocatable -o Runtime.o ${objects} ${start_files}
  DEPENDS ${parts} ${objects} COMMAND_EXPAND_LISTS)
set(api ${PROJECT_SOURCE_DIR}/include/kiln/Runtime)
set_source_files_properties(RuntimeImage.S PROPERTIES
  INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR}
  OBJECT_DEPENDS "${CMAKE_CURRENT_BINARY_DIR}/Runtime.o;${api}/kiln.h;${api}/generate.h")

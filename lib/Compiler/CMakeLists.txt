kiln_library(KilnArtifactWriter
  ArtifactWriter.cpp
  Bytecode.cpp
  LINK KilnHost KilnRuntime
)
set_source_files_properties(ArtifactWriter.cpp PROPERTIES
  COMPILE_DEFINITIONS KILN_VERSION="${PROJECT_VERSION}")

kiln_library(KilnCompiler
  Compiler.cpp
  Files.cpp
  Pipelines.cpp
  Probe.cpp
  Reproducer.cpp
  LINK KilnArtifactWriter KilnCodegenCPU KilnGraph KilnImport
)

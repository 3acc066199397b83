kiln_library(KilnArtifactWriter
  ArtifactWriter.cpp
  Bytecode.cpp
  LINK KilnHost KilnRuntime KilnTarget
)
set_source_files_properties(ArtifactWriter.cpp PROPERTIES
  COMPILE_DEFINITIONS KILN_VERSION="${PROJECT_VERSION}")

kiln_library(KilnCompiler
  Cache.cpp
  Calibration.cpp
  Compilation.cpp
  Compiler.cpp
  Files.cpp
  Pipelines.cpp
  Probe.cpp
  Reproducer.cpp
  Source.cpp
  Tuner.cpp
  TuningRecords.cpp
  LINK KilnArtifactWriter KilnCodegenCPU KilnCodegenGPU KilnGraph KilnImport
)
# The cache tells builds of the compiler apart by this hash.
target_link_options(KilnCompiler INTERFACE LINKER:--build-id=sha1)

kiln_library(KilnSession
  RandomInputs.cpp
  Session.cpp
  Tensor.cpp
  TensorFiles.cpp
  Tolerance.cpp
  Zip.cpp
  LINK KilnCompiler ${KILN_ARCHIVE_LIBRARIES}
)
target_include_directories(KilnSession SYSTEM PRIVATE ${LibArchive_INCLUDE_DIRS})

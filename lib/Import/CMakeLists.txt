find_package(Protobuf REQUIRED)

# ONNX's schema comes from the onnx Python package. It is moved to a namespace
# of Kiln's own, so that its classes cannot clash with another library's copy.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util; print(importlib.util.find_spec('onnx').origin)"
  OUTPUT_VARIABLE onnx_module OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
cmake_path(REPLACE_FILENAME onnx_module onnx.proto OUTPUT_VARIABLE onnx_schema)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${onnx_schema})
file(READ ${onnx_schema} schema)
string(REPLACE "package onnx;" "package kiln.onnx.proto;" schema "${schema}")
set(generated ${PROJECT_BINARY_DIR}/include/kiln/Import)
file(CONFIGURE OUTPUT ${generated}/onnx.proto CONTENT "@schema@" @ONLY)
add_custom_command(OUTPUT ${generated}/onnx.pb.cc ${generated}/onnx.pb.h
  COMMAND protobuf::protoc -I ${generated} --cpp_out=${generated} ${generated}/onnx.proto
  DEPENDS ${generated}/onnx.proto
  COMMENT "Generating kiln/Import/onnx.pb.h")
add_custom_target(KilnOnnxSchema DEPENDS ${generated}/onnx.pb.h)
add_dependencies(KilnGenerated KilnOnnxSchema)

kiln_library(KilnImport
  ${generated}/onnx.pb.cc
  Datum.cpp
  Forks.cpp
  Graph.cpp
  ModelFile.cpp
  NarrowValues.cpp
  Node.cpp
  Onnx.cpp
  Paths.cpp
  Sequence.cpp
  UserOperators.cpp
  Operators/Attention.cpp
  Operators/Containers.cpp
  Operators/ControlFlow.cpp
  Operators/Detection.cpp
  Operators/Elementwise.cpp
  Operators/Gguf.cpp
  Operators/Indexing.cpp
  Operators/Matrix.cpp
  Operators/Microsoft.cpp
  Operators/Normalization.cpp
  Operators/Packed.cpp
  Operators/Quantization.cpp
  Operators/Random.cpp
  Operators/Recurrent.cpp
  Operators/Reduction.cpp
  Operators/Resampling.cpp
  Operators/Sequential.cpp
  Operators/Shape.cpp
  Operators/Signals.cpp
  Operators/Window.cpp
  LINK KilnComposite protobuf::libprotobuf-lite
)
target_include_directories(KilnImport PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})

# Prints docs/onnx-ops.md.
add_executable(kiln-onnx-ops OperatorPage.cpp)
target_link_libraries(kiln-onnx-ops PRIVATE KilnImport)
add_dependencies(kiln-onnx-ops KilnGenerated)

# libFuzzer targets for what reads a user's files. They get coverage from the `fuzz` preset.

add_custom_target(kiln-fuzzers)

# kiln_fuzzer(name sources... LINK libraries...)
function(kiln_fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" LINK)
  add_executable(${name} EXCLUDE_FROM_ALL ${ARG_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE ${ARG_LINK})
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(kiln-fuzzers ${name})
endfunction()

kiln_fuzzer(kiln-fuzz-artifact ArtifactFuzzer.cpp LINK KilnRuntime)
kiln_fuzzer(kiln-fuzz-onnx OnnxFuzzer.cpp ProtobufMutator.cpp LINK KilnImport)
kiln_fuzzer(kiln-fuzz-tensors TensorFuzzer.cpp LINK KilnSession)

# A library, so that the wheel's command can share the Python module's LLVM.
kiln_library(KilnCommands
  Commands.cpp
  Inputs.cpp
  Options.cpp
  Paths.cpp
  Quantize.cpp
  LINK KilnCheck KilnProfile KilnTuning
)
target_compile_definitions(KilnCommands PRIVATE KILN_VERSION="${PROJECT_VERSION}")
target_include_directories(KilnCommands INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)

add_executable(kiln kiln.cpp)
target_link_libraries(kiln PRIVATE KilnCommands)

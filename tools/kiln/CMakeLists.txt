# A library, so that the wheel's command can share the Python module's LLVM.
kiln_library(KilnCommands
  Commands.cpp
  Inputs.cpp
  Options.cpp
  Paths.cpp
  Quantize.cpp
  LINK KilnCheck KilnProfile KilnTuning
)
# It includes MLIR's headers, which cannot follow another file's `using namespace llvm`.
set_source_files_properties(Options.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_definitions(KilnCommands PRIVATE KILN_VERSION="${PROJECT_VERSION}")
target_include_directories(KilnCommands INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)

add_executable(kiln kiln.cpp)
target_link_libraries(kiln PRIVATE KilnCommands)
# A target plug-in finds Kiln's code here.
if(NOT KILN_STATIC)
  set_target_properties(kiln PROPERTIES ENABLE_EXPORTS ON)
endif()

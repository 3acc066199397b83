find_package(ZLIB REQUIRED)

add_library(KilnTensors STATIC Tensor.cpp TensorFiles.cpp Zip.cpp)
target_link_libraries(KilnTensors PUBLIC KilnDtypes PRIVATE KilnFiles KilnImport ZLIB::ZLIB)
target_include_directories(KilnTensors INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})

add_library(KilnCommands STATIC
  Check.cpp
  Commands.cpp
  Contender.cpp
  EmulatorProfile.cpp
  Options.cpp
  Paths.cpp
  Profile.cpp
  ProfileReports.cpp
  Ptxas.cpp
  Quantize.cpp
  Session.cpp
  Tolerance.cpp
  Tune.cpp
)
target_link_libraries(KilnCommands PRIVATE KilnCompiler KilnRuntime KilnTensors)
target_compile_definitions(KilnCommands PRIVATE KILN_VERSION="${PROJECT_VERSION}")
target_include_directories(KilnCommands INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})

set_target_properties(KilnCommands PROPERTIES UNITY_BUILD ON)

add_executable(kiln kiln.cpp)
target_link_libraries(kiln PRIVATE KilnCommands)

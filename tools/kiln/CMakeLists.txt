find_package(ZLIB REQUIRED)

add_library(KilnCommands STATIC
  Check.cpp
  Commands.cpp
  Contender.cpp
  EmulatorProfile.cpp
  Options.cpp
  Profile.cpp
  ProfileReports.cpp
  Ptxas.cpp
  Quantize.cpp
  Session.cpp
  Tensor.cpp
  Tune.cpp
  Zip.cpp
)
target_link_libraries(KilnCommands PRIVATE KilnCompiler KilnRuntime ZLIB::ZLIB)
target_compile_definitions(KilnCommands PRIVATE KILN_VERSION="${PROJECT_VERSION}")
target_include_directories(KilnCommands INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})

add_executable(kiln kiln.cpp)
target_link_libraries(kiln PRIVATE KilnCommands)

find_package(ZLIB REQUIRED)

add_executable(kiln
  kiln.cpp
  Check.cpp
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
target_link_libraries(kiln PRIVATE KilnCompiler KilnRuntime ZLIB::ZLIB)
target_compile_definitions(kiln PRIVATE KILN_VERSION="${PROJECT_VERSION}")

# The runtime stands alone: no LLVM header, library or precompiled header.
find_package(Threads REQUIRED)

add_library(KilnRuntime STATIC
  Call.cpp
  Checksum.cpp
  Context.cpp
  CpuFeatures.cpp
  CudaDevice.cpp
  CudaQueue.cpp
  CudaWatchdog.cpp
  Devices.cpp
  Format.cpp
  Generator.cpp
  Interpreter.cpp
  Model.cpp
  Parallel.cpp
  Sampler.cpp
  Saving.cpp
  Support.cpp
  ThreadPool.cpp)
set_target_properties(KilnRuntime PROPERTIES
  POSITION_INDEPENDENT_CODE ON
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  UNITY_BUILD ON)
target_compile_features(KilnRuntime PUBLIC cxx_std_20)
target_compile_options(KilnRuntime PRIVATE -fno-exceptions)
target_include_directories(KilnRuntime PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(KilnRuntime PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# libkiln_runtime.so, which exports the C API alone.
add_library(kiln_runtime SHARED $<TARGET_OBJECTS:KilnRuntime>)
set_target_properties(kiln_runtime PROPERTIES LINKER_LANGUAGE CXX)
file(CONFIGURE OUTPUT exports.map CONTENT "{ global: kiln_*; local: *; };")
target_link_options(kiln_runtime PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map)
target_include_directories(kiln_runtime INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(kiln_runtime PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

add_library(KilnEmbedded OBJECT Embedded.c)
target_include_directories(KilnEmbedded PRIVATE ${PROJECT_SOURCE_DIR}/include)

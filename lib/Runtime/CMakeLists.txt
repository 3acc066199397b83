# The runtime stands alone: no LLVM header, library or precompiled header.
find_package(Threads REQUIRED)

add_library(KilnRuntime STATIC
  Call.cpp
  Checksum.cpp
  Context.cpp
  CpuFeatures.cpp
  CPU/CpuDevice.cpp
  CUDA/CudaDevice.cpp
  CUDA/CudaQueue.cpp
  CUDA/CudaWatchdog.cpp
  Device.cpp
  Drivers.cpp
  Format.cpp
  Generator.cpp
  Interpreter.cpp
  Model.cpp
  Parallel.cpp
  Plugins.cpp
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

# What a driver plug-in links: a copy of the runtime that is all its own.
add_library(KilnDriver INTERFACE)
target_link_libraries(KilnDriver INTERFACE KilnRuntime)
target_link_options(KilnDriver INTERFACE LINKER:--exclude-libs,ALL)

add_library(KilnEmbedded OBJECT Embedded.c)
target_include_directories(KilnEmbedded PRIVATE ${PROJECT_SOURCE_DIR}/include)

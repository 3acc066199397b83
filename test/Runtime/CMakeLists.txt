# The programs that this folder's lit tests run.

add_executable(kiln-thread-pool-test ThreadPoolTest.cpp)
target_link_libraries(kiln-thread-pool-test PRIVATE KilnRuntime)

add_library(kiln-test-kernels MODULE Kernels.cpp)
add_executable(kiln-artifact-test ArtifactTest.cpp)
target_link_libraries(kiln-artifact-test PRIVATE KilnRuntime)
target_compile_definitions(kiln-artifact-test PRIVATE
  KILN_TEST_KERNELS="$<TARGET_FILE:kiln-test-kernels>")
add_dependencies(kiln-artifact-test kiln-test-kernels)

add_executable(kiln-load-test LoadTest.cpp)
target_link_libraries(kiln-load-test PRIVATE KilnRuntime)

add_executable(kiln-cancel-test CancelTest.cpp)
target_link_libraries(kiln-cancel-test PRIVATE KilnRuntime)

add_executable(kiln-run-from-c RunFromC.c)
target_link_libraries(kiln-run-from-c PRIVATE kiln_runtime)

add_executable(kiln-generate ${PROJECT_SOURCE_DIR}/examples/generate.c)
target_link_libraries(kiln-generate PRIVATE kiln_runtime)

# The runtime for AArch64, which the NEON tests run under qemu-user. It needs that architecture's
# C and C++ libraries, so it is built only on request.
get_target_property(runtime_sources KilnRuntime SOURCES)
list(TRANSFORM runtime_sources PREPEND ${PROJECT_SOURCE_DIR}/lib/Runtime/)
add_library(KilnRuntimeAArch64 OBJECT EXCLUDE_FROM_ALL ${runtime_sources})
set_target_properties(KilnRuntimeAArch64 PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_include_directories(KilnRuntimeAArch64 PUBLIC ${PROJECT_SOURCE_DIR}/include)
set(cross_options --target=aarch64-linux-gnu -fno-sanitize=all)
target_compile_options(KilnRuntimeAArch64 PUBLIC ${cross_options} -fno-exceptions)
target_link_options(KilnRuntimeAArch64 PUBLIC ${cross_options})

add_executable(kiln-serve-aarch64 EXCLUDE_FROM_ALL Serve.cpp)
target_link_libraries(kiln-serve-aarch64 PRIVATE KilnRuntimeAArch64)

# A libcuda.so.1 that checks its caller and runs kernels on the emulator. Only it needs cuda.h.
file(GLOB cuda_wheels ${Python_SITEARCH}/nvidia/*/include)
find_path(KILN_CUDA_INCLUDE cudaTypedefs.h HINTS ${cuda_wheels} $ENV{CUDA_HOME}/include /usr/local/cuda/include)
if(KILN_CUDA_INCLUDE)
  add_library(kiln-stand-in-driver SHARED StandIn.cpp StandInDriver.cpp StandInStreams.cpp)
  target_include_directories(kiln-stand-in-driver SYSTEM PRIVATE ${KILN_CUDA_INCLUDE})
  target_link_libraries(kiln-stand-in-driver PRIVATE KilnEmulator)
  target_link_options(kiln-stand-in-driver PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(kiln-stand-in-driver PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/driver)
endif()

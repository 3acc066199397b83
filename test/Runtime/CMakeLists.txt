# The programs that this folder's lit tests run.

add_executable(kiln-thread-pool-test ThreadPoolTest.cpp)
target_link_libraries(kiln-thread-pool-test PRIVATE KilnRuntime)

add_library(kiln-test-kernels MODULE Kernels.cpp)
add_executable(kiln-artifact-test ArtifactTest.cpp)
target_link_libraries(kiln-artifact-test PRIVATE KilnRuntime)
target_compile_definitions(kiln-artifact-test PRIVATE
  KILN_TEST_KERNELS="$<TARGET_FILE:kiln-test-kernels>")
add_dependencies(kiln-artifact-test kiln-test-kernels)

add_executable(kiln-run-from-c RunFromC.c)
target_link_libraries(kiln-run-from-c PRIVATE kiln_runtime)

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

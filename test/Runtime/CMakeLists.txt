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

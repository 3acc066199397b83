# What test/python/test_emulator*.py run their kernels with.
add_executable(kiln-emulate Emulate.cpp)
target_link_libraries(kiln-emulate PRIVATE KilnBackendGPU KilnEmulator)

# Built whenever the runtime for AArch64 is.
add_executable(kiln-fiber-test-aarch64 EXCLUDE_FROM_ALL
  FiberTest.cpp ${PROJECT_SOURCE_DIR}/lib/Emulator/Fiber.cpp)
set_target_properties(kiln-fiber-test-aarch64 PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_link_libraries(kiln-fiber-test-aarch64 PRIVATE KilnRuntimeAArch64)
add_dependencies(kiln-serve-aarch64 kiln-fiber-test-aarch64)

# What test/python/test_emulator*.py run their kernels with.
add_executable(kiln-emulate Emulate.cpp)
target_link_libraries(kiln-emulate PRIVATE KilnCodegen KilnRuntime)

# One more driver of the runtime, and like it free of LLVM. A program that links it has the device.
add_library(KilnEmulator STATIC
  BasicInstructions.cpp
  Block.cpp
  CopyInstructions.cpp
  Device.cpp
  Fiber.cpp
  GlobalMemory.cpp
  Program.cpp
  SharedMemory.cpp
  TensorCoreInstructions.cpp
  Traffic.cpp)
set_target_properties(KilnEmulator PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  UNITY_BUILD ON)
# AddressSanitizer loses track of stacks that are switched and abandoned.
target_compile_options(KilnEmulator PRIVATE -fno-exceptions -fno-sanitize=address)
target_link_libraries(KilnEmulator PUBLIC KilnRuntime)
target_link_options(KilnEmulator INTERFACE LINKER:--undefined=kilnEmulatorRegistration)

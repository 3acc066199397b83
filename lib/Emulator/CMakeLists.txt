# A device of the runtime, and like it free of LLVM. Each needs the other.
add_library(KilnEmulator STATIC
  BasicInstructions.cpp
  Block.cpp
  CopyInstructions.cpp
  Device.cpp
  Fiber.cpp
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

target_compile_definitions(KilnRuntime PRIVATE KILN_HAS_EMULATOR)
target_link_libraries(KilnRuntime PRIVATE KilnEmulator)
target_sources(kiln_runtime PRIVATE $<TARGET_OBJECTS:KilnEmulator>)

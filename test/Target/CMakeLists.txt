# The plug-ins of examples/target, which build in seconds with the precompiled header.
set(example ${PROJECT_SOURCE_DIR}/examples/target)

add_library(ToyTarget MODULE ${example}/ToyTarget.cpp)
target_link_libraries(ToyTarget PRIVATE KilnMLIR)
target_link_options(ToyTarget PRIVATE LINKER:--build-id)
target_precompile_headers(ToyTarget REUSE_FROM KilnPrecompiled)
add_dependencies(ToyTarget KilnGenerated)

add_library(ToyDriver MODULE ${example}/ToyDriver.cpp)
target_link_libraries(ToyDriver PRIVATE KilnDriver)

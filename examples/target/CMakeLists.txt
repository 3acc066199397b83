# A target and its driver, built as plug-ins against an installed Kiln.
cmake_minimum_required(VERSION 3.25)
project(KilnToy LANGUAGES C CXX)

find_package(Kiln REQUIRED COMPONENTS Compiler)

# Only the headers: Kiln's code must come from the compiler, or there would be two of each op.
add_library(ToyTarget MODULE ToyTarget.cpp)
target_link_libraries(ToyTarget PRIVATE Kiln::Headers)
# The cache tells builds of a plug-in apart by this hash, and is off without it.
target_link_options(ToyTarget PRIVATE LINKER:--build-id)

# A machine that only runs models needs this one alone, and no LLVM.
add_library(ToyDriver MODULE ToyDriver.cpp)
target_link_libraries(ToyDriver PRIVATE Kiln::Driver)

# Builds against an installed Kiln: cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.25)
project(KilnEmbedding LANGUAGES C CXX)

find_package(Kiln REQUIRED)

add_executable(classify classify.c)
target_link_libraries(classify PRIVATE Kiln::Runtime)

if(TARGET Kiln::Compiler)
  add_executable(compile compile.cpp)
  target_link_libraries(compile PRIVATE Kiln::Compiler)
endif()

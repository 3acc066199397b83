cmake_minimum_required(VERSION 3.25)
project(Kiln VERSION 0.1.0 LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_compile_options(-Wall -Wextra -Wno-unused-parameter)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(MLIR 22.1 REQUIRED CONFIG)
include(cmake/Kiln.cmake)

add_subdirectory(lib)
add_subdirectory(tools)
add_subdirectory(test)

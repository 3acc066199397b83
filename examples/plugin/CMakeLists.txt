# A pass for kiln-opt, built against an installed Kiln. The target `check` runs its lit test.
cmake_minimum_required(VERSION 3.25)
project(KilnPlugin LANGUAGES C CXX)

find_package(Kiln REQUIRED COMPONENTS Compiler)
find_program(KILN_OPT kiln-opt REQUIRED)

# Only the headers: Kiln's code must come from kiln-opt, or there would be two of each op.
add_library(ApproximateGelu MODULE ApproximateGelu.cpp)
target_link_libraries(ApproximateGelu PRIVATE Kiln::Headers)

add_custom_target(check
  COMMAND ${LLVM_TOOLS_BINARY_DIR}/lit -v ${CMAKE_CURRENT_SOURCE_DIR}/test
          -Dopt=${KILN_OPT} -Dplugin=$<TARGET_FILE:ApproximateGelu>
          -Dtools=${LLVM_TOOLS_BINARY_DIR} -Doutput=${CMAKE_CURRENT_BINARY_DIR}
  DEPENDS ApproximateGelu)

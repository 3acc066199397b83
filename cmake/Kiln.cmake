# The functions that declare Kiln's MLIR-based libraries, tools and TableGen files.

# What every target that uses MLIR shares. Generated files count as system
# headers, like MLIR's own, so that warnings and lint cover only written code.
add_library(KilnMLIR INTERFACE)
target_include_directories(KilnMLIR INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_include_directories(KilnMLIR SYSTEM INTERFACE
  $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include> ${MLIR_INCLUDE_DIRS} ${LLVM_INCLUDE_DIRS})
target_compile_options(KilnMLIR INTERFACE
  "$<BUILD_INTERFACE:$<$<COMPILE_LANG_AND_ID:CXX,Clang>:SHELL:-Xclang -fno-pch-timestamp>>")
target_compile_features(KilnMLIR INTERFACE cxx_std_20)
target_link_libraries(KilnMLIR INTERFACE ${KILN_MLIR_LIBRARIES})
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include)

add_custom_target(KilnGenerated)

# The headers that most of Kiln includes, parsed once.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/Precompiled.cpp CONTENT "")
add_library(KilnPrecompiled OBJECT ${PROJECT_BINARY_DIR}/Precompiled.cpp)
target_link_libraries(KilnPrecompiled PRIVATE KilnMLIR)
target_precompile_headers(KilnPrecompiled PRIVATE
  <mlir/Dialect/Affine/IR/AffineOps.h>
  <mlir/Dialect/Arith/IR/Arith.h>
  <mlir/Dialect/Func/IR/FuncOps.h>
  <mlir/Dialect/LLVMIR/LLVMDialect.h>
  <mlir/Dialect/Linalg/IR/Linalg.h>
  <mlir/Dialect/Linalg/Transforms/Transforms.h>
  <mlir/Dialect/Math/IR/Math.h>
  <mlir/Dialect/MemRef/IR/MemRef.h>
  <mlir/Dialect/SCF/IR/SCF.h>
  <mlir/Dialect/Tensor/IR/Tensor.h>
  <mlir/Dialect/Vector/IR/VectorOps.h>
  <mlir/IR/DialectImplementation.h>
  <mlir/IR/DialectResourceBlobManager.h>
  <mlir/IR/Matchers.h>
  <mlir/IR/PatternMatch.h>
  <mlir/Pass/Pass.h>
  <mlir/Pass/PassManager.h>
  <mlir/Transforms/GreedyPatternRewriteDriver.h>
  <llvm/ADT/TypeSwitch.h>
  <llvm/Support/FormatVariadic.h>)

# kiln_tablegen(kiln/X/File.td OUTPUT mlir-tblgen-flags...) writes OUTPUT into
# the build tree's include/kiln/X.
function(kiln_tablegen source output)
  cmake_path(GET source PARENT_PATH folder)
  set(path ${PROJECT_BINARY_DIR}/include/${folder}/${output})
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include/${folder})
  list(TRANSFORM MLIR_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE includes)
  add_custom_command(OUTPUT ${path}
    COMMAND ${LLVM_TOOLS_BINARY_DIR}/mlir-tblgen ${ARGN} ${includes} -I${PROJECT_SOURCE_DIR}/include
            ${PROJECT_SOURCE_DIR}/include/${source} -o ${path} -d ${path}.d --write-if-changed
    DEPENDS ${PROJECT_SOURCE_DIR}/include/${source}
    DEPFILE ${path}.d
    COMMENT "Generating ${folder}/${output}")
  string(MAKE_C_IDENTIFIER ${folder}/${output} name)
  add_custom_target(${name} DEPENDS ${path})
  add_dependencies(KilnGenerated ${name})
endfunction()

# kiln_passes(kiln/X Group) generates Passes.h.inc, with registerGroupPasses(),
# and the reference text from kiln/X/Passes.td.
function(kiln_passes folder group)
  kiln_tablegen(${folder}/Passes.td Passes.h.inc -gen-pass-decls -name ${group})
  kiln_tablegen(${folder}/Passes.td Passes.md -gen-pass-doc)
endfunction()

# kiln_library(Name sources... [LINK libraries...])
function(kiln_library name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" LINK)
  add_library(${name} STATIC ${ARG_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PUBLIC KilnMLIR ${ARG_LINK})
  target_precompile_headers(${name} REUSE_FROM KilnPrecompiled)
  # Most of a file's time goes to MLIR's templates, which the files of a batch share.
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON)
  add_dependencies(${name} KilnGenerated)
  set_property(GLOBAL APPEND PROPERTY KILN_LIBRARIES ${name})
endfunction()

kiln_passes(kiln/Backends/LLVM LLVMBackend)

find_package(LLD REQUIRED CONFIG HINTS ${LLVM_LIBRARY_DIR}/cmake/lld)

kiln_library(KilnBackendLLVM
  ApproximateMath.cpp
  Arithmetic.cpp
  Backend.cpp
  ExpandFunctions.cpp
  Functions.cpp
  Linker.cpp
  LowerToLLVM.cpp
  Real.cpp
  Trigonometry.cpp
  LINK KilnLinalg KilnTarget KilnTileDialect ${KILN_LLD_LIBRARIES}
)

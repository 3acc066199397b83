kiln_passes(kiln/Codegen Codegen)

find_package(LLD REQUIRED CONFIG HINTS ${LLVM_LIBRARY_DIR}/cmake/lld)

kiln_library(KilnCodegen
  KernelSignature.cpp
  LinalgBuilder.cpp
  LLVM/ApproximateMath.cpp
  LLVM/Arithmetic.cpp
  LLVM/Backend.cpp
  LLVM/Linker.cpp
  LLVM/LowerToLLVM.cpp
  LLVM/ObjectCode.cpp
  LowerConversions.cpp
  LowerElementwise.cpp
  LowerLayers.cpp
  Normalize.cpp
  PlainLoops.cpp
  Recompile/Instrument.cpp
  Recompile/Recompile.cpp
  SearchSpace.cpp
  ToLinalg.cpp
  LINK KilnComposite KilnTarget ${KILN_LLD_LIBRARIES}
)

kiln_passes(kiln/Codegen Codegen)

kiln_library(KilnCodegen
  KernelSignature.cpp
  LinalgBuilder.cpp
  LowerElementwise.cpp
  LowerLayers.cpp
  ToLinalg.cpp
  LINK KilnDialect KilnTarget
)

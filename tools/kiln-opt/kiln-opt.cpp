// Runs any of Kiln's passes and pipelines on MLIR text.

#include "kiln/Codegen/Host/Passes.h"
#include "kiln/Codegen/Passes.h"
#include "kiln/Dialect/Ops.h"
#include "kiln/Graph/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  registry.insert<kiln::KilnDialect, kiln::host::HostDialect,
                  mlir::func::FuncDialect, mlir::linalg::LinalgDialect>();
  mlir::registerCanonicalizerPass();
  mlir::registerCSEPass();
  kiln::registerGraphPasses();
  kiln::registerHostPasses();
  kiln::registerCodegenPasses();
  return mlir::asMainReturnCode(
      mlir::MlirOptMain(argc, argv, "Kiln's pass driver\n", registry));
}

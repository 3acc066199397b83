// Turns the locations of a kernel from Python into debug information, of the
// kind that LLVM keeps track of but does not emit.

#include "Instrument.h"
#include "kiln/Backends/GPU/Recompile.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/IR/BuiltinOps.h"
#include "llvm/BinaryFormat/Dwarf.h"

namespace kiln::recompile {

/// Only a kernel that was written by hand has a line, and names for buffers.
static bool keepNames(mlir::LLVM::LLVMFuncOp kernel) {
  if (!isa<mlir::FileLineColLoc>(kernel.getLoc()))
    return false;
  mlir::Builder builder(kernel);
  llvm::SmallVector<mlir::Attribute> names;
  for (mlir::BlockArgument parameter : kernel.getArguments())
    if (auto name = dyn_cast<mlir::NameLoc>(parameter.getLoc()))
      names.push_back(builder.getArrayAttr(
          {builder.getStringAttr(kParameterName +
                                 llvm::Twine(parameter.getArgNumber())),
           name.getName()}));
  if (!names.empty())
    kernel.setPassthroughAttr(builder.getArrayAttr(names));
  return !names.empty();
}

static void keepLines(mlir::LLVM::LLVMFuncOp kernel) {
  using namespace mlir::LLVM;
  mlir::MLIRContext *context = kernel.getContext();
  auto getFile = [&](mlir::FileLineColLoc place) {
    return DIFileAttr::get(context, place.getFilename().getValue(), "");
  };
  auto createId = [&] {
    return mlir::DistinctAttr::create(mlir::UnitAttr::get(context));
  };
  auto start = cast<mlir::FileLineColLoc>(kernel.getLoc());
  DIFileAttr file = getFile(start);
  auto unit = DICompileUnitAttr::get(
      createId(), llvm::dwarf::DW_LANG_Python, file, /*producer=*/{},
      /*isOptimized=*/true, DIEmissionKind::None);
  auto function = DISubprogramAttr::get(
      context, createId(), unit, file, kernel.getNameAttr(),
      /*linkageName=*/{}, file, start.getLine(), start.getLine(),
      DISubprogramFlags::Definition, DISubroutineTypeAttr::get(context, {}),
      /*retainedNodes=*/{}, /*annotations=*/{});

  // A function that the kernel calls may be in another file.
  kernel.getBody().walk([&](mlir::Operation *op) {
    auto place = op->getLoc()->findInstanceOf<mlir::FileLineColLoc>();
    place = place ? place : start;
    op->setLoc(mlir::FusedLoc::get(
        context, {place},
        DILexicalBlockFileAttr::get(function, getFile(place), 0)));
  });
  kernel->setLoc(mlir::FusedLoc::get(context, {start}, function));
}

} // namespace kiln::recompile

void kiln::keepSourceLines(mlir::ModuleOp kernels) {
  for (auto kernel : kernels.getOps<mlir::LLVM::LLVMFuncOp>())
    if (recompile::keepNames(kernel))
      recompile::keepLines(kernel);
}

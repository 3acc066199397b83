// Lets a task use what the thread's previous task of the same launch left in
// scratch.

#pragma once

#include "kiln/Backends/Common/KernelBuilder.h"
#include "kiln/Tile/Passes.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"

namespace kiln::cpu {
using namespace codegen;

/// It takes the one word of scratch that the runtime clears, so only the first
/// in a kernel remembers anything.
class ScratchMemo {
public:
  explicit ScratchMemo(KernelBuilder &b) : b(b) {
    if (std::exchange(b.usesClearedWord, true))
      return;
    word = b.allocateScratch(b.getI64Type(), 1);
    word.memref.getDefiningOp<memref::ViewOp>()
        .getSource()
        .getDefiningOp()
        ->setAttr(kClearedAttr, b.getUnitAttr());
  }

  /// Runs `fill`, unless its last run on this thread had the same `key`.
  void update(const Dim &key, function_ref<void()> fill) const {
    if (!word.memref)
      return fill();
    Value mark =
        b.make<arith::IndexCastOp>(b.getI64Type(), b.materialize(key + 1));
    b.when(b.make<arith::CmpIOp>(arith::CmpIPredicate::ne, mark,
                                 b.load(word, Dim(0), {})),
           [&] {
             b.store(mark, word, Dim(0), {});
             fill();
           });
  }

private:
  KernelBuilder &b;
  Buffer word;
};

} // namespace kiln::cpu

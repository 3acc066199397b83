// Lets a task use what the thread's previous task of the same launch left in
// scratch.

#pragma once

#include "kiln/Backends/Common/KernelBuilder.h"
#include "kiln/Tile/Passes.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"

namespace kiln::cpu {
using namespace codegen;

/// The one word of scratch that the runtime clears before each launch.
inline Buffer allocateClearedWord(KernelBuilder &b) {
  b.usesClearedWord = true;
  Buffer word = b.allocateScratch(b.getI64Type(), 1);
  word.memref.getDefiningOp<memref::ViewOp>()
      .getSource()
      .getDefiningOp()
      ->setAttr(kClearedAttr, b.getUnitAttr());
  return word;
}

/// It takes that word, so only the first in a kernel remembers anything.
class ScratchMemo {
public:
  explicit ScratchMemo(KernelBuilder &b) : b(b) {
    if (!b.usesClearedWord)
      word = allocateClearedWord(b);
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

/// The other use of that word: a bit for each thing that a thread has done.
class LaunchFlags {
public:
  explicit LaunchFlags(KernelBuilder &b) : b(b) {}

  bool hasRoom() const { return taken == 0 ? !b.usesClearedWord : taken < 63; }

  /// Runs `body` when the thread first comes here in a launch.
  void once(function_ref<void()> body) {
    Buffer word = allocateClearedWord(b);
    Value flags = b.load(word, Dim(0), {});
    Value raised = b.make<arith::OrIOp>(
        flags,
        b.make<arith::ConstantOp>(b.getI64IntegerAttr(int64_t{1} << taken++)));
    b.when(b.make<arith::CmpIOp>(arith::CmpIPredicate::ne, flags, raised), [&] {
      b.store(raised, word, Dim(0), {});
      body();
    });
  }

private:
  KernelBuilder &b;
  int taken = 0;
};

} // namespace kiln::cpu

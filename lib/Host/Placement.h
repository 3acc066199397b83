// Decides which buffers share memory, from their lifetimes.

#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/SmallVector.h"

#include <cstdint>

namespace kiln::host {

/// A buffer that is in use from step `first` to step `last`, both included.
struct Lifetime {
  int64_t first;
  int64_t last;
  /// Positive. A typical size, where the real one varies.
  int64_t bytes;
};

/// One buffer's place in the arena. It starts where the last to end of those
/// `below` it ends, or at 0 if there are none.
struct Stacked {
  unsigned buffer;
  llvm::SmallVector<unsigned, 2> below;
  /// Nothing lies on it, so it may be what ends the arena.
  bool isOnTop = true;
};

/// Stacks `buffers`, given in order of `first`, so that of any two in use at
/// once, one lies below the other, directly or not. They are therefore apart
/// whatever their real sizes. Each comes after those below it in the result.
llvm::SmallVector<Stacked> stackBuffers(llvm::ArrayRef<Lifetime> buffers);

/// Numbers `buffers`, given in order of `first`, so that those in use at once
/// differ.
llvm::SmallVector<unsigned> assignSlots(llvm::ArrayRef<Lifetime> buffers);

} // namespace kiln::host

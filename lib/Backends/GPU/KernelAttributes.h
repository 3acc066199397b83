// What a GPU kernel on buffers says about its launches, in attributes. A size
// among them is an `array<i64>`: a factor, then the positions among the
// launch's sizes that it is multiplied by.

#pragma once

#include "llvm/ADT/StringRef.h"

namespace kiln::gpu {

/// In a block; 1 if it is missing.
constexpr llvm::StringLiteral kThreadsAttr = "kiln.threads";
/// The grid's size, where that is a constant.
constexpr llvm::StringLiteral kBlocksAttr = "kiln.blocks";
constexpr llvm::StringLiteral kSharedBytesAttr = "kiln.shared_bytes";
/// A dictionary for each tensor map, with the fields of a `TensorMapRecipe`.
constexpr llvm::StringLiteral kTensorMapsAttr = "kiln.tensor_maps";
/// The size of each buffer, once the arguments' types no longer say it.
constexpr llvm::StringLiteral kBufferBytesAttr = "kiln.buffer_bytes";

/// The global that stands for a block's dynamic shared memory.
constexpr llvm::StringLiteral kSharedMemory = "__shared";
/// NVPTX's address spaces.
constexpr unsigned kGlobalSpace = 1, kSharedSpace = 3;

} // namespace kiln::gpu

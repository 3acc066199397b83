// The block formats in which GGUF files hold quantised weights.

#pragma once

#include "Graph.h"

namespace kiln::onnx {

/// Their names in ONNX, such as "gguf:q4_0".
SmallVector<StringRef> getGgufFormats();

/// The f32 tensor of `shape` that a list of bytes in one of those holds.
Tensor decodeGguf(Tensor bytes, StringRef format, ArrayRef<int64_t> shape);

} // namespace kiln::onnx

// Tensors that the command line owns, and NumPy's files of them.

#pragma once

#include "kiln/Runtime/kiln.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/MemoryBuffer.h"

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace kiln::cli {

/// A named, dense, row-major tensor.
struct Tensor {
  /// The contents start out undefined.
  static llvm::Expected<Tensor> allocate(llvm::StringRef name, kiln_dtype dtype,
                                         llvm::ArrayRef<int64_t> dims);

  char *data() const { return storage->getBufferStart(); }
  size_t bytes() const { return storage->getBufferSize(); }
  size_t size() const { return bytes() / kiln_dtype_size(dtype); }

  /// Element `index` as text, which is exact for integers.
  std::string format(size_t index) const;
  double get(size_t index) const;
  void set(size_t index, double value);

  std::string name;
  kiln_dtype dtype;
  llvm::SmallVector<int64_t> dims;
  std::unique_ptr<llvm::WritableMemoryBuffer> storage;
};

bool isFloat(kiln_dtype dtype);

/// Reads a .npy file as one unnamed tensor, a .npz file as named ones, or
/// ONNX's .pb file as one that may have a name.
llvm::Expected<std::vector<Tensor>> readTensorFile(llvm::StringRef path);

/// Replaces `path` atomically.
llvm::Error writeNpzFile(llvm::StringRef path, llvm::ArrayRef<Tensor> tensors);

} // namespace kiln::cli

// Tensors that own their memory: the inputs and outputs of a session.

#pragma once

#include "kiln/Compiler/Dtypes.h"
#include "kiln/Runtime/kiln.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/MemoryBuffer.h"

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace kiln::tools {

/// A named, dense, row-major tensor.
struct Tensor {
  /// The contents start out undefined.
  static llvm::Expected<Tensor> allocate(llvm::StringRef name, kiln_dtype dtype,
                                         llvm::ArrayRef<int64_t> dims);

  static llvm::Expected<Tensor> copy(const kiln_tensor &view);

  /// Points into this tensor.
  kiln_tensor getView() const {
    return {name.c_str(), dtype, dims.size(), dims.data(), data()};
  }
  char *data() const { return storage->getBufferStart(); }
  size_t bytes() const { return storage->getBufferSize(); }
  size_t size() const { return bytes() / kiln_dtype_size(dtype); }

  /// Element `index` as text, which is exact for integers.
  std::string format(size_t index) const;
  double get(size_t index) const { return loadElement(dtype, data(), index); }
  void set(size_t index, double value) {
    storeElement(dtype, data(), index, value);
  }

  /// Gives opaque bytes the type `wanted`, if that is one of theirs.
  void adoptType(kiln_dtype wanted) {
    if (isOpaque && wanted > KILN_U64)
      dtype = wanted;
  }

  std::string name;
  kiln_dtype dtype;
  llvm::SmallVector<int64_t> dims;
  std::unique_ptr<llvm::WritableMemoryBuffer> storage;
  /// Whether its file left the type open, as NumPy does for the narrow types.
  bool isOpaque = false;
};

/// None if a size is negative, or the product overflows.
std::optional<int64_t> countBytes(kiln_dtype dtype,
                                  llvm::ArrayRef<int64_t> dims);

/// "f32[1, 3]".
std::string describe(const Tensor &tensor);

} // namespace kiln::tools

// Allocates tensors and prints their elements.

#include "kiln/Session/Tensor.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CheckedArithmetic.h"
#include "llvm/Support/Format.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/raw_ostream.h"

#include <algorithm>

#include <sys/mman.h>

namespace kiln::tools {
using namespace llvm;

std::optional<int64_t> countBytes(kiln_dtype dtype, ArrayRef<int64_t> dims) {
  std::optional<int64_t> bytes = kiln_dtype_size(dtype);
  for (int64_t dim : dims)
    bytes = bytes && dim >= 0 ? checkedMul(*bytes, dim) : std::nullopt;
  return bytes;
}

Expected<Tensor> Tensor::allocate(StringRef name, kiln_dtype dtype,
                                  ArrayRef<int64_t> dims) {
  constexpr size_t alignment = 64;
  Tensor tensor{name.str(), dtype, to_vector(dims), nullptr};
  if (std::optional<int64_t> bytes = countBytes(dtype, dims))
    tensor.storage = WritableMemoryBuffer::getNewUninitMemBuffer(
        *bytes, "", Align(alignment));
  if (!tensor.storage)
    return createStringError("tensor '" + name + "' does not fit in memory");
  // Huge pages, as NumPy asks for, so that timings match those from Python.
  constexpr size_t hugePage = 2 << 20;
  if (tensor.bytes() >= 2 * hugePage) {
    size_t skipped = offsetToAlignedAddr(tensor.data(), Align(hugePage));
    madvise(tensor.data() + skipped,
            alignDown(tensor.bytes() - skipped, hugePage), MADV_HUGEPAGE);
  }
  return tensor;
}

Expected<Tensor> Tensor::copy(const kiln_tensor &view) {
  Expected<Tensor> tensor =
      allocate(view.name, view.dtype, {view.dims, view.rank});
  if (tensor)
    std::copy_n(static_cast<const char *>(view.data), tensor->bytes(),
                tensor->data());
  return tensor;
}

std::string Tensor::format(size_t index) const {
  if (!isFloat(dtype))
    return toString(loadBits(dtype, data(), index), /*Radix=*/10);
  std::string text;
  raw_string_ostream(text) << llvm::format("%g", get(index));
  return text;
}

std::string describe(const Tensor &tensor) {
  return formatv("{0}[{1}]", kiln_dtype_name(tensor.dtype),
                 make_range(tensor.dims.begin(), tensor.dims.end()));
}

} // namespace kiln::tools

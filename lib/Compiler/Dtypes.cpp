// Converts the runtime's element types and their values.

#include "kiln/Compiler/Dtypes.h"

#include "llvm/ADT/APFloat.h"
#include "llvm/ADT/STLExtras.h"

#include <array>
#include <cstring>

namespace kiln {

using llvm::APFloat;

static_assert(llvm::endianness::native == llvm::endianness::little);

std::optional<kiln_dtype> getDtype(mlir::Type type) {
  if (type.isF64() || type.isF32())
    return type.isF64() ? KILN_F64 : KILN_F32;
  if (type.isF16() || type.isBF16())
    return type.isF16() ? KILN_F16 : KILN_BF16;
  if (type.isInteger(1))
    return KILN_BOOL;
  for (auto [step, bits] : llvm::enumerate(std::array{8, 16, 32, 64}))
    if (type.isInteger(bits))
      return static_cast<kiln_dtype>(
          (type.isUnsignedInteger() ? KILN_U8 : KILN_I8) + step);
  return std::nullopt;
}

/// Null for an integer type.
static const llvm::fltSemantics *getSemantics(kiln_dtype dtype) {
  switch (dtype) {
  case KILN_F64:
    return &APFloat::IEEEdouble();
  case KILN_F32:
    return &APFloat::IEEEsingle();
  case KILN_F16:
    return &APFloat::IEEEhalf();
  case KILN_BF16:
    return &APFloat::BFloat();
  default:
    return nullptr;
  }
}

bool isFloat(kiln_dtype dtype) { return getSemantics(dtype) != nullptr; }

llvm::APSInt loadBits(kiln_dtype dtype, const void *data, size_t index) {
  size_t width = kiln_dtype_size(dtype);
  uint64_t bits = 0;
  std::memcpy(&bits, static_cast<const char *>(data) + index * width, width);
  return llvm::APSInt(llvm::APInt(8 * width, bits),
                      /*isUnsigned=*/dtype < KILN_I8 || dtype > KILN_I64);
}

double loadElement(kiln_dtype dtype, const void *data, size_t index) {
  // The common case, at a fraction of APFloat's cost.
  if (dtype == KILN_F32)
    return static_cast<const float *>(data)[index];
  llvm::APSInt bits = loadBits(dtype, data, index);
  if (const llvm::fltSemantics *semantics = getSemantics(dtype))
    return APFloat(*semantics, bits).convertToDouble();
  return bits.isSigned() ? static_cast<double>(bits.getSExtValue())
                         : static_cast<double>(bits.getZExtValue());
}

void storeElement(kiln_dtype dtype, void *data, size_t index, double value) {
  uint64_t bits = 0;
  if (const llvm::fltSemantics *semantics = getSemantics(dtype)) {
    APFloat rounded(value);
    bool isInexact = false;
    rounded.convert(*semantics, APFloat::rmNearestTiesToEven, &isInexact);
    bits = rounded.bitcastToAPInt().getZExtValue();
  } else {
    bits = static_cast<int64_t>(value);
  }
  size_t width = kiln_dtype_size(dtype);
  std::memcpy(static_cast<char *>(data) + index * width, &bits, width);
}

} // namespace kiln

// Converts the runtime's element types and their values.

#include "kiln/Compiler/Dtypes.h"

#include "mlir/IR/BuiltinTypes.h"
#include "llvm/ADT/APFloat.h"

#include <cmath>
#include <cstring>

namespace kiln {

using llvm::APFloat;

static_assert(llvm::endianness::native == llvm::endianness::little);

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
  case KILN_F8E4M3FN:
    return &APFloat::Float8E4M3FN();
  case KILN_F8E4M3FNUZ:
    return &APFloat::Float8E4M3FNUZ();
  case KILN_F8E5M2:
    return &APFloat::Float8E5M2();
  case KILN_F8E5M2FNUZ:
    return &APFloat::Float8E5M2FNUZ();
  case KILN_F8E8M0:
    return &APFloat::Float8E8M0FNU();
  case KILN_F6E2M3:
    return &APFloat::Float6E2M3FN();
  case KILN_F6E3M2:
    return &APFloat::Float6E3M2FN();
  case KILN_F4E2M1:
    return &APFloat::Float4E2M1FN();
  default:
    return nullptr;
  }
}

static bool isSigned(kiln_dtype dtype) {
  return *kiln_dtype_name(dtype) == 'i';
}

static unsigned getBitWidth(kiln_dtype dtype) {
  if (const llvm::fltSemantics *semantics = getSemantics(dtype))
    return APFloat::getSizeInBits(*semantics);
  if (dtype == KILN_I4 || dtype == KILN_U4)
    return 4;
  return dtype == KILN_I2 || dtype == KILN_U2 ? 2 : 8 * kiln_dtype_size(dtype);
}

std::optional<kiln_dtype> getDtype(mlir::Type type) {
  if (type.isInteger(1))
    return KILN_BOOL;
  auto real = llvm::dyn_cast<mlir::FloatType>(type);
  for (int code = KILN_F64; code <= KILN_U2; ++code) {
    auto dtype = static_cast<kiln_dtype>(code);
    if (real ? getSemantics(dtype) == &real.getFloatSemantics()
             : !isFloat(dtype) && dtype != KILN_BOOL &&
                   type.isInteger(getBitWidth(dtype)) &&
                   type.isUnsignedInteger() != isSigned(dtype))
      return dtype;
  }
  return std::nullopt;
}

bool isFloat(kiln_dtype dtype) { return getSemantics(dtype) != nullptr; }

llvm::APSInt loadBits(kiln_dtype dtype, const void *data, size_t index) {
  size_t width = kiln_dtype_size(dtype);
  uint64_t bits = 0;
  std::memcpy(&bits, static_cast<const char *>(data) + index * width, width);
  return llvm::APSInt(llvm::APInt(64, bits).trunc(getBitWidth(dtype)),
                      /*isUnsigned=*/!isSigned(dtype));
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
    APFloat rounded(dtype == KILN_F8E8M0 ? std::abs(value) : value);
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

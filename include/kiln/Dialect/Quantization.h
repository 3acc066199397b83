// What a front end or the quantiser may say about a quantised weight.

#pragma once

#include "llvm/ADT/StringRef.h"

namespace kiln {

/// On the op that dequantises a weight: how far a product with it may round
/// its other operand, if that is a float. Without it, not at all.
constexpr llvm::StringLiteral kActivationsAttr = "kiln.activations";

/// To 16 bits, with a scale for each row, image or group.
constexpr llvm::StringRef kSixteenBits = "i16";
/// To 8 bits, with a scale for each row or image.
constexpr llvm::StringRef kBytesByRow = "i8";
/// To 8 bits, with a scale for each short run of a row.
constexpr llvm::StringRef kBytesByGroup = "i8_groups";
/// To their signs, times the mean magnitude of each row or image.
constexpr llvm::StringRef kSigns = "sign";

} // namespace kiln

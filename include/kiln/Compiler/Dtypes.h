// The runtime's element types: which one an MLIR type is, and the values that
// elements of each hold.

#pragma once

#include "kiln/Runtime/kiln.h"

#include "mlir/IR/Types.h"
#include "llvm/ADT/APSInt.h"

#include <optional>

namespace kiln {

/// None for an element type that the runtime does not know.
std::optional<kiln_dtype> getDtype(mlir::Type type);

bool isFloat(kiln_dtype dtype);

/// The bits of element `index`, signed if `dtype` is a signed integer.
llvm::APSInt loadBits(kiln_dtype dtype, const void *data, size_t index);
double loadElement(kiln_dtype dtype, const void *data, size_t index);
/// Rounds to a float, and truncates to an integer.
void storeElement(kiln_dtype dtype, void *data, size_t index, double value);

} // namespace kiln

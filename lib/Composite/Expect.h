// Checks an operand's shape, in words that name the operand.

#pragma once

#include "kiln/Composite/Tensor.h"

#include "llvm/Support/FormatVariadic.h"

namespace kiln::composite {

inline bool expectRank(Tensor x, int64_t rank, StringRef name) {
  return x.getBuilder().require(
      x.getRank() == rank,
      llvm::formatv("{0} must have {1} dimensions, not {2}", name, rank,
                    x.getRank()));
}

/// `x`, whose sizes later steps then know to be those of `shape`.
inline Tensor expectShape(Tensor x, ArrayRef<Dim> shape, StringRef name) {
  if (expectRank(x, std::ssize(shape), name))
    for (auto [axis, size] : llvm::enumerate(shape))
      x.getBuilder().check(x.getDim(axis), ShapeConstraint::Equal, size,
                           "dimension " + Twine(axis) + " of " + name +
                               " is {0}, but must be {1}");
  return x.reshape(shape);
}

} // namespace kiln::composite

// Random numbers, from a counter-based generator: element `i` of a draw is a
// function of a key and of `i`, so any threads may compute it in any order.
//
// A key is a `tensor<ui64>`. Two draws from one key are not independent.

#pragma once

#include "kiln/Composite/Tensor.h"

#include "mlir/IR/BuiltinOps.h"

namespace kiln::composite {

/// The state in which the runtime gives each run the seed and its own number.
constexpr llvm::StringLiteral kRandomState = "kiln.random";

/// A key that no other node, run or iteration of a loop has. With `seed`, it
/// depends on that in place of the model's seed and the node.
Tensor newKey(GraphBuilder &b, std::optional<int64_t> seed = {});
/// Computes the keys that `newKey` has only stood in for.
void deriveKeys(ModuleOp module);

/// The shape of `type`, with `sizes` for its dynamic dimensions.
Shape getDrawShape(GraphBuilder &b, ShapedType type, ValueRange sizes);

/// Threefry-2x32-20 of each element's position plus `first`, as `ui64`.
Tensor randomBits(Tensor key, ArrayRef<Dim> shape, const Operand &first = 0);
/// Uniform from `low` up to, but never reaching, `high`.
Tensor randomUniform(Tensor key, ArrayRef<Dim> shape, Type type, double low = 0,
                     double high = 1);
/// Normal, with mean 0 and deviation 1.
Tensor randomNormal(Tensor key, ArrayRef<Dim> shape, Type type);
/// Booleans that are true with the probabilities in `p`.
Tensor bernoulli(Tensor key, Tensor p);
/// `count` positions in each row of `weights`, drawn in proportion to those.
Tensor multinomial(Tensor key, Tensor weights, const Dim &count, bool replaces);

} // namespace kiln::composite

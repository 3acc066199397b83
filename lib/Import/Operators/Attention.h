// The parts of attention that ONNX's operator and Microsoft's variants share.

#pragma once

#include "Graph.h"

namespace kiln::onnx {

/// [batch, length, heads * features] as [batch, heads, length, features].
Tensor splitHeads(Tensor x, int64_t heads);
Tensor joinHeads(Tensor x);

/// One attention, over tensors of [batch, heads, length, features].
struct Attention {
  Tensor query, key, value;
  /// By default, one over the root of the number of features.
  std::optional<double> scale = std::nullopt;
  double softcap = 0;
  bool isCausal = false;
  /// How many keys precede the first query, in each batch; null for none.
  Tensor offset = {query.getBuilder()};
  /// What is added to the scores, and where keys are visible; each may be null.
  Tensor bias = {query.getBuilder()}, visible = {query.getBuilder()};

  /// Adds a float mask to `bias`, or narrows `visible` by a boolean one.
  void addMask(Tensor mask);
  /// Each key's position minus each query's.
  Tensor getDistances() const;
  /// True for the keys before the length that each batch has in `lengths`.
  Tensor isWithin(Tensor lengths) const;
  /// The result. `stages`, if given, receives the scores as they are after the
  /// product, the cap, the mask and the softmax.
  Tensor compute(SmallVectorImpl<Tensor> *stages = nullptr);
};

/// Rotates pairs of the leading features of `x`, [batch, heads, length,
/// features], by angles whose tables are [batch, length, pairs].
Tensor rotate(Tensor x, Tensor cosines, Tensor sines, bool isInterleaved);

/// `cache` with `update` written along `axis`, from each batch's own start.
Tensor writeToCache(Tensor cache, Tensor update, Tensor starts, int64_t axis,
                    bool wraps = false);

} // namespace kiln::onnx

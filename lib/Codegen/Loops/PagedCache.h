// What the kernels on a paged cache have in common on any target: where a
// token's key and value lie, and the steps of an online softmax.

#pragma once

#include "KernelBuilder.h"

namespace kiln::loops {

/// Every index that it reads from a tensor is clamped, so that no input can
/// take a kernel outside its buffers.
class PagedCache {
public:
  /// The cache is the kernel's result.
  PagedCache(KernelBuilder &b, CacheWriteOp op);
  PagedCache(KernelBuilder &b, PagedAttentionOp op);

  Dim getSequence(const Dim &token) const;
  Dim getPosition(const Dim &token) const;
  /// Where one head starts in the block at `column` of a sequence's table.
  Dim locateBlock(const Dim &sequence, const Dim &column,
                  const Dim &head) const;
  Dim locateKey(const Dim &block, const Dim &place, const Dim &feature) const {
    return block + feature * blockTokens + place;
  }
  Dim locateValue(const Dim &block, const Dim &place,
                  const Dim &feature) const {
    return block + keyFeatures * blockTokens + place * valueFeatures + feature;
  }

  /// These convert to and from f32.
  Value load(const Lanes &address, LaneSet lanes) const;
  void store(Value value, const Lanes &address, LaneSet lanes) const;

  Buffer elements;
  Dim tokens, sequenceCount, columns;
  int64_t heads, keyFeatures, valueFeatures, blockTokens;

private:
  template <typename Op>
  PagedCache(KernelBuilder &b, Op op, Buffer elements, Value keys);
  Dim loadIndex(Buffer list, const Dim &at, const Dim &limit) const;

  KernelBuilder &b;
  Buffer table, sequences, positions;
  Dim blocks;
};

/// The arithmetic of a softmax over scores that come a few at a time. It takes
/// scalars or vectors of f32.
class OnlineSoftmax {
public:
  explicit OnlineSoftmax(KernelBuilder &b) : b(b) {}

  /// `value`, in the type of `like`.
  Value constant(double value, Value like) const;
  /// Applies the op's `softcap`, if it has one.
  Value cap(PagedAttentionOp op, Value score) const;
  /// Ignores a NaN score, which reaches the result through its weight.
  Value getGreater(Value score, Value maximum) const;
  /// exp(score - maximum), which is 0 while every key is hidden.
  Value getWeight(Value score, Value maximum) const;
  /// 1 / sum, or 0 if there was no key.
  Value getReciprocal(Value sum) const;
  Value getLogSum(Value maximum, Value sum) const;

private:
  KernelBuilder &b;
};

/// The first position that the token before `end` sees.
Dim getFirstVisible(PagedAttentionOp op, const Dim &end);

/// Run `part` of `parts` about equal ones, between `begin` and `end`.
std::pair<Dim, Dim> getShare(KernelBuilder &b, const Dim &begin, const Dim &end,
                             const Dim &part, const Dim &parts);

/// Computes `count` features from `first` on, in vectors of `width`, for `row`
/// of the result as [tokens * heads, features].
void mergeParts(KernelBuilder &b, MergeAttentionOp op, const Dim &row,
                const Dim &first, int64_t count, int64_t width);

} // namespace kiln::loops

// What the kernels on a paged cache have in common on any target: where a
// token's key and value lie, and which keys an attention takes.

#pragma once

#include "kiln/Backends/Common/KernelBuilder.h"

namespace kiln::codegen {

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

/// Applies the op's `softcap`, if it has one.
Value capScore(KernelBuilder &b, PagedAttentionOp op, Value score);

/// The first position that the token before `end` sees.
Dim getFirstVisible(PagedAttentionOp op, const Dim &end);

/// Run `part` of `parts` about equal ones, between `begin` and `end`.
std::pair<Dim, Dim> getShare(KernelBuilder &b, const Dim &begin, const Dim &end,
                             const Dim &part, const Dim &parts);

/// Computes `count` features from `first` on, in vectors of `width`, for `row`
/// of the result as [tokens * heads, features].
void mergeParts(KernelBuilder &b, MergeAttentionOp op, const Dim &row,
                const Dim &first, int64_t count, int64_t width);

} // namespace kiln::codegen

// Places buffers by simulating an allocator on their typical sizes.

#include "Placement.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"

#include <map>
#include <utility>

namespace kiln::host {

using llvm::ArrayRef;
using llvm::SmallVector;

/// Replays the lifetimes: each buffer is acquired in turn, after all that have
/// ended by then were released.
static void replay(ArrayRef<Lifetime> buffers,
                   llvm::function_ref<void(unsigned)> acquire,
                   llvm::function_ref<void(unsigned)> release) {
  auto byEnd = llvm::to_vector(llvm::seq<unsigned>(buffers.size()));
  llvm::sort(byEnd, [&](unsigned a, unsigned b) {
    return std::pair(buffers[a].last, a) < std::pair(buffers[b].last, b);
  });
  const unsigned *next = byEnd.begin();
  for (auto [index, buffer] : llvm::enumerate(buffers)) {
    while (buffers[*next].last < buffer.first)
      release(*next++);
    acquire(index);
  }
}

namespace {

/// The free ranges of an arena that grows when none of them will do.
class Gaps {
public:
  /// Returns the offset of `bytes` that are no longer free.
  int64_t take(int64_t bytes) {
    auto gap = choose(bytes);
    if (gap == byOffset.end()) {
      int64_t offset = end;
      if (!byOffset.empty() && byOffset.rbegin()->second.getEnd() == end)
        offset = remove(std::prev(byOffset.end())).offset;
      end = offset + bytes;
      return offset;
    }
    Gap taken = remove(gap);
    if (taken.bytes > bytes)
      add({taken.offset + bytes, taken.bytes - bytes, taken.freedAt});
    return taken.offset;
  }

  void giveBack(int64_t offset, int64_t bytes) {
    Gap gap{offset, bytes, ++clock};
    if (auto after = byOffset.find(gap.getEnd()); after != byOffset.end())
      gap.bytes += remove(after).bytes;
    if (auto after = byOffset.lower_bound(offset);
        after != byOffset.begin() &&
        std::prev(after)->second.getEnd() == offset) {
      Gap before = remove(std::prev(after));
      gap.offset = before.offset;
      gap.bytes += before.bytes;
    }
    add(gap);
  }

private:
  struct Gap {
    int64_t offset, bytes, freedAt;

    int64_t getEnd() const { return offset + bytes; }
    /// Orders the smallest first and, among equals, the latest.
    std::pair<int64_t, int64_t> getRank() const { return {bytes, -freedAt}; }
  };
  using Position = std::map<int64_t, Gap>::iterator;

  /// Of the gaps that fit nearly best, the one freed last, since it is the
  /// likeliest to be in the cache still.
  Position choose(int64_t bytes) {
    constexpr int maxCandidates = 8;
    auto tightest = byRank.lower_bound({bytes, INT64_MIN});
    auto best = byOffset.end();
    auto candidate = tightest;
    for (int i = 0; i < maxCandidates && candidate != byRank.end() &&
                    candidate->first.first <= 2 * tightest->first.first;
         ++i, ++candidate)
      if (best == byOffset.end() ||
          candidate->second->second.freedAt > best->second.freedAt)
        best = candidate->second;
    return best;
  }

  void add(const Gap &gap) {
    byRank.emplace(gap.getRank(), byOffset.emplace(gap.offset, gap).first);
  }

  Gap remove(Position position) {
    Gap gap = position->second;
    byRank.erase(gap.getRank());
    byOffset.erase(position);
    return gap;
  }

  std::map<int64_t, Gap> byOffset;
  /// No two gaps share a `freedAt`, so ranks are unique.
  std::map<std::pair<int64_t, int64_t>, Position> byRank;
  int64_t end = 0;
  int64_t clock = 0;
};

} // namespace

SmallVector<Stacked> stackBuffers(ArrayRef<Lifetime> buffers) {
  SmallVector<Stacked> stack;
  auto placeOn = [&](unsigned upper, unsigned lower) {
    stack[upper].below.push_back(lower);
    stack[lower].isOnTop = false;
  };

  // The buffers in use always form a chain, from the lowest to the highest. So
  // tying a new one to its two neighbours orders it against all of them.
  Gaps gaps;
  SmallVector<int64_t> offsets;
  std::map<int64_t, unsigned> inUse;
  auto acquire = [&](unsigned buffer) {
    stack.push_back({buffer, {}});
    offsets.push_back(gaps.take(buffers[buffer].bytes));
    auto position = inUse.emplace(offsets.back(), buffer).first;
    if (position != inUse.begin())
      placeOn(buffer, std::prev(position)->second);
    if (std::next(position) != inUse.end())
      placeOn(std::next(position)->second, buffer);
  };
  auto release = [&](unsigned buffer) {
    inUse.erase(offsets[buffer]);
    gaps.giveBack(offsets[buffer], buffers[buffer].bytes);
  };
  replay(buffers, acquire, release);

  llvm::sort(stack, [&](const Stacked &a, const Stacked &b) {
    return std::pair(offsets[a.buffer], a.buffer) <
           std::pair(offsets[b.buffer], b.buffer);
  });
  return stack;
}

SmallVector<unsigned> assignSlots(ArrayRef<Lifetime> buffers) {
  SmallVector<unsigned> slots, free;
  unsigned count = 0;
  replay(
      buffers,
      [&](unsigned) {
        slots.push_back(free.empty() ? count++ : free.pop_back_val());
      },
      [&](unsigned buffer) { free.push_back(slots[buffer]); });
  return slots;
}

} // namespace kiln::host

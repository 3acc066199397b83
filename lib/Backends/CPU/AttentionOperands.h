// How the tasks of an attention read its operands: queries, keys and values are
// copied to scratch in the forms that the register tile wants, and the mask is
// read in place.

#pragma once

#include "Tasks.h"

namespace kiln::cpu {

/// Values are staged this many times smaller. Their weights are divided by
/// their sum only at the end, so the totals could overflow before that.
constexpr double kValueHeadroom = 0x1p16;

class AttentionOperands {
public:
  /// Reserves the start of scratch.
  AttentionOperands(KernelBuilder &b, const Attention &attention,
                    ScheduleAttr schedule);

  /// Copies a head's keys and values, unless this thread has them already, and
  /// its queries from `begin` to `end`.
  void stage(const Dim &ofBatch, const Dim &ofHead, const Dim &begin,
             const Dim &end);

  /// Fetches one row of each operand for the head after this one.
  void prefetchNextHead(const Dim &row);

  /// Where a query's features start in `queries`.
  Dim locateQuery(const Dim &query) const;
  /// Where the panel that starts at `key` does in `keys`.
  Dim locateKeys(const Dim &key) const;
  /// Where a key's row of the panel that starts at `feature` is in `values`.
  Dim locateValues(const Dim &key, const Dim &feature) const;

  /// The keys to compute for `query`, going by their positions alone.
  Dim countKeys(const Dim &query) const;
  /// Adds the mask to one query's scores for the keys from `key` on.
  Value applyMask(Value scores, const Dim &query, const Dim &key,
                  LaneSet lanes);
  /// A range of keys outside which the queries from `begin` to `end` give no
  /// weight. It starts at a panel.
  std::pair<Dim, Dim> findVisibleKeys(const Dim &begin, const Dim &end);

  const Shape queryShape, valueShape;
  /// Scaled, as [query][feature].
  Buffer queries;
  /// [panel][feature][key] and [panel][key][feature].
  Buffer keys, values;

private:
  Value load(const StridedAccess &input, const Dim &ofHead, const Dim &row,
             const Dim &feature, LaneSet lanes);
  Dim getGroup(const Dim &ofHead);
  void stageKeys(const Dim &group);
  void stageValues(const Dim &group);
  Value isFinite(Buffer staged, const Dim &count);
  Value readMask(const Dim &query, const Dim &key, LaneSet lanes);
  std::pair<Dim, Dim> scanMask(const Dim &query);

  KernelBuilder &b;
  const Attention &a;
  AttentionOp op;
  Type type;
  int64_t width, panelWidth;
  ScratchMemo memo;
  /// Whether the staged keys and values are all finite. If not, no key is
  /// skipped, as a weight of 0 would make NaN of it.
  Buffer finiteFlag;
  /// 0 if they are, and else the number of keys.
  Dim forcedKeys;
  Dim batch, head, firstQuery;
  Dim nextBatch, nextHead, nextGroup;
};

} // namespace kiln::cpu

// Copies an attention's operands to scratch, and finds what its mask hides.

#include "AttentionOperands.h"
#include "kiln/Backends/Common/ElementEmitter.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

#include <cfloat>
#include <cmath>

namespace kiln::cpu {

AttentionOperands::AttentionOperands(KernelBuilder &b,
                                     const Attention &attention,
                                     ScheduleAttr schedule)
    : queryShape(b.analysis.getShape(AttentionOp(attention.op).getQuery())),
      valueShape(b.analysis.getShape(AttentionOp(attention.op).getValue())),
      b(b), a(attention), op(attention.op), type(a.getAccumulatorType()),
      width(b.getVectorWidth(type)), panelWidth(schedule.getTileColumns()),
      memo(b) {
  queries = b.allocateScratch(type, schedule.getTaskRows() * queryShape[3]);
  keys =
      b.allocateScratch(type, locateKeys(roundUp(valueShape[2], panelWidth)));
  values = b.allocateScratch(
      type, locateValues(0, roundUp(valueShape[3], panelWidth)));
  if (op.getCausal() || op.getMask())
    finiteFlag = b.allocateScratch(b.getI1Type(), 1);
}

//===----------------------------------------------------------------------===//
// Queries, keys and values
//===----------------------------------------------------------------------===//

Dim AttentionOperands::locateQuery(const Dim &query) const {
  return (query - firstQuery) * queryShape[3];
}

Dim AttentionOperands::locateKeys(const Dim &key) const {
  return key * roundUp(queryShape[3], width);
}

Dim AttentionOperands::locateValues(const Dim &key, const Dim &feature) const {
  return feature * valueShape[2] + key * panelWidth;
}

/// The head of the keys and values.
Dim AttentionOperands::getGroup(const Dim &ofHead) {
  if (!queryShape[1].isConstant() || !valueShape[1].isConstant())
    return ofHead;
  return b.divide(ofHead, Dim::floorDiv(queryShape[1], valueShape[1])).first;
}

void AttentionOperands::prefetchNextHead(const Dim &row) {
  auto fetch = [&](const StridedAccess &input, const Dim &ofHead,
                   const Dim &features) {
    Buffer buffer = b.getArgument(input.buffer);
    Dim start = locate(input, {nextBatch, ofHead, row});
    if (input.strides[3] == 1)
      b.loopBy(0, features, buffer.getLineLength(), [&](const Dim &feature) {
        b.prefetch(buffer, start + feature);
      });
  };
  fetch(a.query, nextHead, queryShape[3]);
  fetch(a.key, nextGroup, queryShape[3]);
  fetch(a.value, nextGroup, valueShape[3]);
}

Value AttentionOperands::load(const StridedAccess &input, const Dim &ofHead,
                              const Dim &row, const Dim &feature,
                              LaneSet lanes) {
  Lanes address(locate(input, {batch, ofHead, row, feature}), input.strides[3]);
  Value loaded = b.load(b.getArgument(input.buffer), address, lanes);
  return b.convert<arith::ExtFOp>(b.toVector(loaded, lanes.width), type);
}

/// The last panel repeats the last key.
void AttentionOperands::stageKeys(const Dim &group) {
  const Dim &count = valueShape[2];
  b.loop(0, Dim::ceilDiv(count, panelWidth) * (panelWidth / width),
         [&](const Dim &vector) {
           auto [panel, slot] = b.divide(vector, panelWidth / width);
           Dim start = b.pin(locateKeys(panel * panelWidth) + slot * width);
           b.forEachVector(
               queryShape[3], width, 1, [&](const Dim &feature, LaneSet lanes) {
                 Values rows =
                     llvm::map_to_vector(llvm::seq(width), [&](int64_t i) {
                       Dim key = vector * width + i;
                       if (roundUp(count, panelWidth) != count)
                         key = Dim::min(key, count - 1);
                       return b.resize(load(a.key, group, key, feature, lanes),
                                       width);
                     });
                 for (auto [i, column] : llvm::enumerate(b.transpose(rows)))
                   b.store(column, keys,
                           {start + (feature + i) * panelWidth, 1}, {width});
               });
         });
}

void AttentionOperands::stageValues(const Dim &group) {
  b.loop(0, valueShape[2], [&](const Dim &key) {
    b.forEachVector(valueShape[3], panelWidth, 1,
                    [&](const Dim &feature, LaneSet lanes) {
                      Value row = b.make<arith::MulFOp>(
                          load(a.value, group, key, feature, lanes),
                          b.createSplat(type, 1 / kValueHeadroom, lanes.width));
                      b.store(b.resize(row, panelWidth), values,
                              {locateValues(key, feature), 1}, {panelWidth});
                    });
  });
}

/// `count` is a multiple of the vector width.
Value AttentionOperands::isFinite(Buffer staged, const Dim &count) {
  Value zero = b.createSplat(type, 0, width);
  Values sums = b.unrolledLoop(
      Dim::floorDiv(count, width), 2 * kChains, Values(2 * kChains, zero),
      [&](const Dim &i, int64_t copy, ValueRange before) {
        Values after(before);
        after[copy] = b.make<vector::FMAOp>(
            b.load(staged, {i * width, 1}, {width}), zero, before[copy]);
        return after;
      });
  Value total = zero;
  for (Value sum : sums)
    total = b.make<arith::AddFOp>(total, sum);
  return b.make<vector::ReductionOp>(
      vector::CombiningKind::AND,
      b.make<arith::CmpFOp>(arith::CmpFPredicate::ORD, total, total));
}

void AttentionOperands::stage(const Dim &ofBatch, const Dim &ofHead,
                              const Dim &begin, const Dim &end) {
  std::tie(batch, head, firstQuery) = std::tie(ofBatch, ofHead, begin);
  std::tie(nextBatch, nextHead) =
      b.divide(batch * queryShape[1] + head + 1, queryShape[1]);
  nextGroup = getGroup(nextHead);
  Dim group = getGroup(head);
  memo.update(batch * valueShape[1] + group, [&] {
    stageKeys(group);
    stageValues(group);
    if (finiteFlag.memref)
      b.store(
          b.make<arith::AndIOp>(
              isFinite(keys, locateKeys(roundUp(valueShape[2], panelWidth))),
              isFinite(values,
                       locateValues(0, roundUp(valueShape[3], panelWidth)))),
          finiteFlag, Dim(0), {});
  });
  if (finiteFlag.memref)
    forcedKeys = b.select(b.load(finiteFlag, Dim(0), {}), 0, valueShape[2]);
  b.loop(begin, end, [&](const Dim &query) {
    b.forEachVector(
        queryShape[3], width, 1, [&](const Dim &feature, LaneSet lanes) {
          Value scaled = b.make<arith::MulFOp>(
              load(a.query, head, query, feature, lanes),
              b.createSplat(type, op.getScale().convertToDouble(),
                            lanes.width));
          b.store(scaled, queries, {locateQuery(query) + feature, 1}, lanes);
        });
  });
}

//===----------------------------------------------------------------------===//
// Masks
//===----------------------------------------------------------------------===//

Dim AttentionOperands::countKeys(const Dim &query) const {
  return AttentionOp(op).getCausal()
             ? Dim::min(valueShape[2], query + 1 + forcedKeys)
             : valueShape[2];
}

Value AttentionOperands::readMask(const Dim &query, const Dim &key,
                                  LaneSet lanes) {
  Value mask =
      b.toVector(ElementEmitter(b, lanes).readBroadcast(
                     op.getMask(), {batch, head, query, Lanes(key, 1)}),
                 lanes.width);
  return getElementTypeOrSelf(mask).isInteger(1)
             ? mask
             : b.convert<arith::ExtFOp>(mask, type);
}

Value AttentionOperands::applyMask(Value scores, const Dim &query,
                                   const Dim &key, LaneSet lanes) {
  Value mask = readMask(query, key, lanes);
  if (getElementTypeOrSelf(mask).isInteger(1))
    return b.make<arith::SelectOp>(mask, scores,
                                   b.createSplat(type, -INFINITY, lanes.width));
  return b.make<arith::AddFOp>(scores, mask);
}

/// The keys from the first vector that `query` sees to the last. A mask hides a
/// key with false, -inf or the lowest finite value; but a row of nothing but
/// that value attends to all its keys alike.
std::pair<Dim, Dim> AttentionOperands::scanMask(const Dim &query) {
  Dim count = b.pin(countKeys(query));
  Values none{b.materialize(count), b.materialize(0)};
  Values seen = b.forEachVector(
      count, width, 1, none, [&](const Dim &key, LaneSet lanes, ValueRange in) {
        Value visible = readMask(query, key, lanes);
        if (!getElementTypeOrSelf(visible).isInteger(1))
          visible = b.make<arith::CmpFOp>(
              arith::CmpFPredicate::UGT, visible,
              b.createSplat(type, type.isF64() ? -DBL_MAX : -FLT_MAX,
                            lanes.width));
        if (lanes.mask)
          visible = b.make<arith::AndIOp>(visible, lanes.mask);
        Value any =
            b.make<vector::ReductionOp>(vector::CombiningKind::OR, visible);
        Dim begin = toDim(in[0]), end = toDim(in[1]);
        return Values{b.materialize(b.select(any, Dim::min(begin, key), begin)),
                      b.materialize(b.select(any, key + width, end))};
      });
  Dim begin = toDim(seen[0]), end = toDim(seen[1]);
  Value seesAny = b.isLess(0, end);
  return {b.select(seesAny, begin, 0),
          b.select(seesAny, Dim::min(end, count), count)};
}

std::pair<Dim, Dim> AttentionOperands::findVisibleKeys(const Dim &begin,
                                                       const Dim &end) {
  Dim count = b.pin(countKeys(end - 1));
  if (!op.getMask())
    return {0, count};
  ArrayRef<int64_t> shape = getTensorType(op.getMask()).getShape();
  bool rowsDiffer =
      op.getCausal() || (shape.size() > 1 && shape.end()[-2] != 1);
  Values none{b.materialize(count), b.materialize(0)};
  Values range =
      b.loop(0, rowsDiffer ? end - begin : 1, 1, none,
             [&](const Dim &i, ValueRange in) {
               Dim from = toDim(in[0]), to = toDim(in[1]);
               return b.branch(
                   b.isLess(to - from, count),
                   [&] {
                     auto [first, last] = scanMask(end - 1 - i);
                     return Values{b.materialize(Dim::min(from, first)),
                                   b.materialize(Dim::max(to, last))};
                   },
                   [&] { return Values(in); });
             });
  Dim first = Dim::max(toDim(range[0]) - forcedKeys, 0);
  return {b.divide(first, panelWidth).first * panelWidth,
          b.pin(Dim::max(toDim(range[1]), forcedKeys))};
}

} // namespace kiln::cpu

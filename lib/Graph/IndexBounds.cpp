// Interval arithmetic over the few ops that indices are made with.

#include "IndexBounds.h"

#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/Ops.h"

#include "llvm/ADT/TypeSwitch.h"

namespace kiln {

using Bound = std::optional<Dim>;

static IndexBounds getExtremes(const ConstantData &data) {
  if (data.type.getNumElements() == 0)
    return {};
  auto values = llvm::map_to_vector(
      llvm::seq<int64_t>(data.isSplat ? 1 : data.type.getNumElements()),
      [&](int64_t i) { return data.getInteger(i); });
  return {*llvm::min_element(values), *llvm::max_element(values)};
}

/// Whether a sum or a product of two such numbers is sure not to wrap.
static bool isModest(const IndexBounds &bounds) {
  return llvm::all_of(std::array{bounds.least, bounds.greatest},
                      [](const Bound &bound) {
                        return bound && bound->isConstant() &&
                               llvm::isInt<32>(bound->getStaticSize());
                      });
}

/// For `Dim::min` or `Dim::max`. One bound is enough on the side that it
/// limits.
static Bound pick(Dim (*choose)(const Dim &, const Dim &), const Bound &lhs,
                  const Bound &rhs, bool isLimited) {
  if (lhs && rhs)
    return choose(*lhs, *rhs);
  return !isLimited ? Bound() : lhs ? lhs : rhs;
}

static IndexBounds combineBounds(Operation *op, const IndexBounds &a,
                                 const IndexBounds &b) {
  if (isa<MinOp, MaxOp>(op)) {
    auto *choose = isa<MinOp>(op) ? Dim::min : Dim::max;
    return {pick(choose, a.least, b.least, isa<MaxOp>(op)),
            pick(choose, a.greatest, b.greatest, isa<MinOp>(op))};
  }
  if (!isModest(a) || !isModest(b))
    return {};
  if (isa<AddOp>(op))
    return {*a.least + *b.least, *a.greatest + *b.greatest};
  if (!Dim(0).isAtMost(*a.least) || !Dim(0).isAtMost(*b.least))
    return {};
  return {*a.least * *b.least, *a.greatest * *b.greatest};
}

static IndexBounds findBounds(Value tensor, ShapeAnalysis &shapes, int steps) {
  Operation *op = tensor.getDefiningOp();
  if (std::optional<ConstantData> data = getConstantData(tensor))
    return getExtremes(*data);
  if (!op || steps == 0 || !getElementTypeOrSelf(tensor).isSignlessInteger(64))
    return {};
  auto ofOperand = [&](unsigned index) {
    return findBounds(op->getOperand(index), shapes, steps - 1);
  };
  return llvm::TypeSwitch<Operation *, IndexBounds>(op)
      .Case([&](IotaOp) -> IndexBounds {
        return {0, Dim::product(shapes.getShape(tensor)) - 1};
      })
      .Case([&](ArgsortOp sort) -> IndexBounds {
        return {0, shapes.getDim(sort.getInput(), sort.getAxis()) - 1};
      })
      .Case<ReshapeOp, BroadcastOp, TransposeOp, SliceOp, GatherOp>(
          [&](auto) { return ofOperand(0); })
      .Case<AddOp, MulOp, MinOp, MaxOp>(
          [&](auto) { return combineBounds(op, ofOperand(0), ofOperand(1)); })
      .Default(IndexBounds());
}

IndexBounds findIndexBounds(Value tensor, ShapeAnalysis &shapes) {
  constexpr int kMaxSteps = 8;
  return findBounds(tensor, shapes, kMaxSteps);
}

} // namespace kiln

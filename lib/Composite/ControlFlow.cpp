// Builds branches and loops as `scf.if` and `scf.while` on tensors.
//
// Shape analysis does not look through those ops. So wherever a size is known
// on both sides of one, a reshape on the far side says so.

#include "kiln/Composite/ControlFlow.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/Support/FormatVariadic.h"

namespace kiln::composite {

using llvm::formatv;

namespace {
/// What is known of a tensor whichever path leads to it.
struct Outline {
  explicit Outline(Tensor tensor)
      : sizes(llvm::to_vector_of<std::optional<Dim>>(tensor.getShape())),
        elementType(tensor.getElementType()) {}

  /// Forgets the sizes that `other` does not share; says if there were any.
  bool meet(Tensor other, const Twine &what) {
    if (!other.getBuilder().require(
            other.getRank() == std::ssize(sizes) &&
                other.getElementType() == elementType,
            formatv("{0} is {1} of rank {2} on one path and {3} of rank {4} on "
                    "another, which is not supported",
                    what, elementType, sizes.size(), other.getElementType(),
                    other.getRank())))
      return false;
    bool changed = false;
    for (auto [known, size] : llvm::zip_equal(sizes, other.getShape()))
      if (known && *known != size) {
        known.reset();
        changed = true;
      }
    return changed;
  }

  RankedTensorType getType() const {
    auto shape = llvm::map_to_vector(sizes, [](const std::optional<Dim> &size) {
      return size ? size->getStaticSize() : ShapedType::kDynamic;
    });
    return RankedTensorType::get(shape, elementType);
  }

  /// `tensor` in the type that all paths share.
  Value send(Tensor tensor) const {
    GraphBuilder &b = tensor.getBuilder();
    if (tensor.getValue().getType() == getType())
      return tensor.getValue();
    return tensor::CastOp::create(b.ops, b.loc, getType(), tensor.getValue());
  }

  /// `value`, of that type, with the sizes that are known.
  Tensor receive(GraphBuilder &b, Value value) const {
    Shape shape = b.getShape(value);
    for (auto [size, known] : llvm::zip_equal(shape, sizes))
      size = known.value_or(size);
    return Tensor(b, value).reshape(shape);
  }

  SmallVector<std::optional<Dim>> sizes;
  Type elementType;
};
} // namespace

static Value createComparison(GraphBuilder &b, arith::CmpIPredicate predicate,
                              const Dim &lhs, const Dim &rhs) {
  Value left = lhs.materializeValue(b.ops, b.loc);
  return arith::CmpIOp::create(b.ops, b.loc, predicate, left,
                               rhs.materializeValue(b.ops, b.loc));
}

//===----------------------------------------------------------------------===//
// Branches
//===----------------------------------------------------------------------===//

SmallVector<Tensor> buildIf(GraphBuilder &b, const Dim &condition,
                            Branch branch, function_ref<void()> onOtherRanks) {
  if (condition.isConstant())
    return branch(condition != 0);

  // The types of the results are only known once the branches are built.
  Value holds = createComparison(b, arith::CmpIPredicate::ne, condition, 0);
  auto draft = scf::IfOp::create(b.ops, b.loc, TypeRange(), holds,
                                 /*addThenBlock=*/true, /*addElseBlock=*/true);
  SmallVector<Tensor> results[2];
  b.buildIn(draft.thenBlock(), [&] { results[0] = branch(true); });
  b.buildIn(draft.elseBlock(), [&] { results[1] = branch(false); });
  if (!b.require(results[0].size() == results[1].size(),
                 "the branches differ in their number of outputs"))
    return {};
  auto getRank = std::mem_fn(&Tensor::getRank);
  if (onOtherRanks && !llvm::equal(llvm::map_range(results[0], getRank),
                                   llvm::map_range(results[1], getRank)))
    onOtherRanks();
  auto outlines = llvm::to_vector_of<Outline, 0>(results[0]);
  for (auto [i, outline] : llvm::enumerate(outlines))
    outline.meet(results[1][i], "output " + Twine(i + 1));
  if (b.failed())
    return {};

  auto types = llvm::map_to_vector(
      outlines, [](const Outline &outline) { return Type(outline.getType()); });
  auto op = scf::IfOp::create(b.ops, b.loc, types, holds,
                              /*addThenBlock=*/false, /*addElseBlock=*/false);
  for (auto [region, drafted, tensors] :
       llvm::zip_equal(op->getRegions(), draft->getRegions(), results)) {
    region.takeBody(drafted);
    b.buildIn(&region.front(), [&] {
      SmallVector<Value> values;
      for (auto [outline, tensor] : llvm::zip_equal(outlines, tensors))
        values.push_back(outline.send(tensor));
      scf::YieldOp::create(b.ops, b.loc, values);
    });
  }
  draft.erase();
  SmallVector<Tensor> outputs;
  for (auto [outline, value] : llvm::zip_equal(outlines, op.getResults()))
    outputs.push_back(outline.receive(b, value));
  return outputs;
}

//===----------------------------------------------------------------------===//
// Loops
//===----------------------------------------------------------------------===//

namespace {
/// Builds an `scf.while` that carries the iteration's number, whether to go on,
/// the states, and then the stacks.
class LoopBuilder {
public:
  LoopBuilder(GraphBuilder &b, ArrayRef<Tensor> states)
      : b(b), initial(states),
        outlines(llvm::to_vector_of<Outline, 0>(states)) {}

  SmallVector<Tensor> run(const Dim &limit, const Dim &starts, LoopBody body) {
    // Each attempt takes for granted the sizes that the last one did not
    // change.
    while (!tryBody(body) && !b.failed())
      b.discard(draft);
    if (b.failed())
      return {};
    addStacks();
    scf::WhileOp loop = finish(limit, starts);

    if (starts == 1 && next.goesOn == 1)
      for (Outline &stack :
           MutableArrayRef(outlines).take_back(next.items.size()))
        stack.sizes[0] = b.isAtMost(0, limit) ? limit : Dim::max(limit, 0);
    SmallVector<Tensor> results;
    for (auto [outline, value] :
         llvm::zip_equal(outlines, loop.getResults().drop_front(kScalars)))
      results.push_back(outline.receive(b, value));
    return results;
  }

private:
  static constexpr size_t kScalars = 2;

  /// Says whether the states kept the sizes that `outlines` had.
  bool tryBody(LoopBody body) {
    draft = scf::WhileOp::create(b.ops, b.loc, TypeRange(), ValueRange());
    block = &draft.getAfter().emplaceBlock();
    for (size_t i = 0; i < kScalars; ++i)
      block->addArgument(b.ops.getIndexType(), b.loc);
    b.buildIn(block, [&] {
      auto states = llvm::map_to_vector(outlines, [&](const Outline &outline) {
        return outline.receive(b, block->addArgument(outline.getType(), b.loc));
      });
      b.noteDimensions(getNumber());
      next = body(getNumber(), states);
    });
    bool changed = false;
    for (size_t i = 0; i < outlines.size() && !b.failed(); ++i)
      changed |= outlines[i].meet(next.states[i], "state " + Twine(i + 1));
    return !changed;
  }

  Dim getNumber() const { return Dim(DimSymbol{block->getArgument(0)}); }

  bool isInvariant(const Dim &size) {
    bool isOutside = true;
    size.substitute([&](DimSymbol symbol) {
      isOutside &= !draft.getAfter().isAncestor(symbol.value.getParentRegion());
      return Dim(symbol);
    });
    return isOutside;
  }

  /// Makes a stack of each item one more state, which starts empty.
  void addStacks() {
    for (Tensor item : next.items) {
      Outline stack(item);
      for (std::optional<Dim> &size : stack.sizes)
        if (!isInvariant(*size))
          size.reset();
      stack.sizes.insert(stack.sizes.begin(), std::nullopt);
      outlines.push_back(stack);
      b.buildIn(block, [&] {
        Value held = block->addArgument(stack.getType(), b.loc);
        next.states.emplace_back(
            b, AppendOp::create(b.ops, b.loc, held, item.getValue()));
      });
    }
  }

  Tensor createEmpty(const Outline &stack) {
    auto shape = llvm::map_to_vector<4>(
        stack.sizes, [](const auto &size) { return size.value_or(0); });
    return b.getScalar(stack.elementType, 0).broadcast(shape);
  }

  SmallVector<Value> send(const Dim &number, const Dim &goesOn,
                          ArrayRef<Tensor> states) {
    SmallVector<Value> values{number.materializeValue(b.ops, b.loc),
                              goesOn.materializeValue(b.ops, b.loc)};
    for (auto [outline, state] : llvm::zip_equal(outlines, states))
      values.push_back(outline.send(state));
    return values;
  }

  scf::WhileOp finish(const Dim &limit, const Dim &starts) {
    b.buildIn(block, [&] {
      scf::YieldOp::create(b.ops, b.loc,
                           send(getNumber() + 1, next.goesOn, next.states));
    });
    for (const Outline &stack : ArrayRef(outlines).take_back(next.items.size()))
      initial.push_back(createEmpty(stack));
    SmallVector<Value> inits = send(0, starts, initial);
    Value end = limit.materializeValue(b.ops, b.loc);
    Value zero = inits[0];
    auto loop = scf::WhileOp::create(
        b.ops, b.loc, TypeRange(ValueRange(inits)), inits,
        [&](OpBuilder &test, Location loc, ValueRange carried) {
          using enum arith::CmpIPredicate;
          Value isShort =
              arith::CmpIOp::create(test, loc, slt, carried[0], end);
          Value goesOn = arith::CmpIOp::create(test, loc, ne, carried[1], zero);
          scf::ConditionOp::create(
              test, loc, arith::AndIOp::create(test, loc, isShort, goesOn),
              carried);
        },
        nullptr);
    loop.getAfter().takeBody(draft.getAfter());
    draft.erase();
    return loop;
  }

  GraphBuilder &b;
  SmallVector<Tensor> initial;
  SmallVector<Outline, 0> outlines;
  scf::WhileOp draft;
  Block *block = nullptr;
  Iteration next;
};
} // namespace

SmallVector<Tensor> buildLoop(GraphBuilder &b, const Dim &limit,
                              ArrayRef<Tensor> states, LoopBody body,
                              const Dim &starts) {
  if (b.failed())
    return {};
  if (limit != 1 || starts != 1)
    return LoopBuilder(b, states).run(limit, starts, body);
  Iteration only = body(0, states);
  for (Tensor item : only.items)
    only.states.push_back(item.unsqueeze(0));
  return b.failed() ? SmallVector<Tensor>() : only.states;
}

} // namespace kiln::composite

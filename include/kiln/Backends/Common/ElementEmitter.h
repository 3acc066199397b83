// Evaluates any tensor of a kernel at one vector of positions.
//
// An argument's elements are loaded. A generic's are computed, by emitting its
// body on vectors and asking for its operands in turn, so intermediate tensors
// never reach memory. Map kernels consist of this alone, and contractions and
// attention use it for their masks and epilogues.

#pragma once

#include "kiln/Backends/Common/KernelBuilder.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace kiln::codegen {

using Combiner = function_ref<Value(Value, Value)>;

/// Threads of a GPU that are at the same position, and share out the terms of
/// its reductions.
struct Team {
  int64_t size;
  /// Which of them this thread is.
  Dim member;
  /// The neighbouring terms that a thread takes at once, and how many times
  /// in a row.
  int64_t width, unroll;
  /// Combines a value from each member, and gives each the result.
  function_ref<Value(Value, Combiner)> reduce;
};

/// A copy of an emitter knows all that the original has evaluated. Use one for
/// each nested block, so that nothing defined there is remembered outside it.
class ElementEmitter {
public:
  ElementEmitter(KernelBuilder &builder, LaneSet lanes)
      : b(builder), lanes(lanes) {}

  /// A copy that works on other lanes.
  ElementEmitter on(LaneSet others) const;

  Lanes read(Value tensor, const Position &position);
  /// The element that `access` names at the point `loops` of its nest.
  Lanes read(const Access &access, const Position &loops);
  /// The element of `tensor` once it is broadcast to the rank of `position`.
  Lanes readBroadcast(Value tensor, const Position &position);
  /// As `read`. All of `members` must get here, so it cannot be in a branch.
  Lanes readTogether(const Access &access, const Position &loops,
                     const Team &members);
  /// Evaluates `access`, and stores it as the kernel's result `index`.
  void write(unsigned index, const Access &access, const Position &loops);
  /// The second half of `write`.
  void store(Value element, unsigned index, const Access &access,
             const Position &loops);

  /// Says that the elements of `tensor` that will be read are `value`.
  void define(Value tensor, Value value) { defined.emplace(tensor, value); }

  /// The same for a contraction, given its sums of products at `loops`.
  void defineSums(const Contraction &contraction, const Position &loops,
                  Value sums);

private:
  /// The values of the scalars in a generic's body, at one point of its loops.
  struct Frame {
    Position loops;
    DenseMap<Value, Lanes> scalars;
  };
  struct Known {
    Value tensor;
    Position position;
    LaneSet lanes;
    Lanes element;
  };
  using Results = SmallVector<Lanes, 1>;

  Lanes apply(AffineExpr index, const Position &loops);
  Position apply(ArrayRef<AffineExpr> indices, const Position &loops);
  Lanes getAddress(Value tensor, const Position &position);
  Lanes readCollapsed(Operation *collapse, const Position &position);
  Results evaluate(linalg::GenericOp op, OpResult result,
                   const Position &position);
  Results evaluateBody(linalg::GenericOp op, const Position &loops,
                       ArrayRef<Lanes> accumulators);
  Results evaluateBlock(Block &block, Frame &frame);
  Results evaluateOp(Operation *op, Frame &frame);
  Results evaluateIf(scf::IfOp op, Frame &frame);
  Lanes getScalar(Value scalar, Frame &frame);

  // Reductions, in Reductions.cpp.

  /// Combines `inits` with the terms along the `reduced` loops.
  Results reduce(linalg::GenericOp op, const Position &loops,
                 ArrayRef<Loop> reduced, ArrayRef<Lanes> inits);
  /// Reduces over some loops, each of which starts at its given position.
  using Reducer = function_ref<Value(const Position &, ArrayRef<Loop>)>;
  Value sumInBlocks(Position loops, ArrayRef<Loop> reduced, int64_t block,
                    Value totals, Reducer sumBlock);
  Value sumAccurately(const Position &loops, ArrayRef<Loop> reduced,
                      int64_t block, Value init, Reducer sumBlock);
  Values reduceInOrder(linalg::GenericOp op, Position loops,
                       ArrayRef<Loop> reduced, ValueRange accumulators);
  Values reduceAlongLanes(linalg::GenericOp op, Position loops,
                          ArrayRef<Loop> reduced, ValueRange accumulators);
  Lanes reduceInParallel(linalg::GenericOp op, const Position &loops,
                         ArrayRef<Loop> reduced, const Lanes &init);
  Lanes reduceInTeam(linalg::GenericOp op, Position loops,
                     ArrayRef<Loop> reduced, const Lanes &init);

  KernelBuilder &b;
  LaneSet lanes;
  /// Null in every nested block, where threads may have gone separate ways.
  const Team *team = nullptr;
  std::optional<std::pair<Value, Value>> defined;
  SmallVector<Known, 0> known;
};

} // namespace kiln::codegen

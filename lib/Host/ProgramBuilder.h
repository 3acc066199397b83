// Builds the body of a `host.entry`, putting each computation in the earliest
// section that can make it.

#pragma once

#include "kiln/Dialect/Host/Ops.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/OperationSupport.h"
#include "llvm/ADT/DenseSet.h"

#include <optional>

namespace kiln::host {

class ProgramBuilder {
public:
  /// Gives `entry` a body that holds an empty arena.
  explicit ProgramBuilder(EntryOp entry);

  ArenaOp getArena() const { return arena; }
  /// Appends to the section that depends on shapes alone.
  OpBuilder atPrepare() const { return OpBuilder(arena); }
  /// Appends to the section that runs every time, or to a block nested in it.
  OpBuilder atRun() const { return OpBuilder::atBlockEnd(current); }
  /// Appends to the first section in which all of `values` are known.
  OpBuilder after(ValueRange values) const {
    return mustWait(values) ? atRun() : atPrepare();
  }

  /// Has `build` append to `block`, the body of a branch or loop. Nothing moves
  /// out of it, since any computation may fail.
  LogicalResult buildNested(Block *block, function_ref<LogicalResult()> build);

  bool dependsOnData(ValueRange values) const;
  void markDependsOnData(Value value) { fromData.insert(value); }

  /// Takes over `op`, a scalar computation in no block, and returns its value:
  /// folded, shared with an equal op, or else newly inserted.
  Value add(Operation *op);

  template <typename Op, typename... Args>
  Value compute(Location loc, Args &&...args) {
    OpBuilder detached(loc.getContext());
    return add(Op::create(detached, loc, std::forward<Args>(args)...));
  }

  Value getConstant(IntegerAttr value);
  Value getIndex(int64_t value);

  /// A typical value of a size, where one follows from those of the inputs.
  std::optional<int64_t> getTypicalValue(Value size) const;
  void setTypicalValue(Value size, int64_t value);

  /// Erases what turned out to be unused. Ends the building.
  void finish();

private:
  struct SameComputation : llvm::DenseMapInfo<Operation *> {
    static unsigned getHashValue(Operation *op);
    static bool isEqual(Operation *a, Operation *b);
  };

  bool mustWait(ValueRange operands) const {
    return current != arena->getBlock() || dependsOnData(operands);
  }
  void inferTypicalValue(Operation *op);

  ArenaOp arena;
  Block *current;
  DenseSet<Value> fromData;
  DenseMap<Attribute, Value> constants;
  DenseSet<Operation *, SameComputation> computations;
  DenseMap<Value, IntegerAttr> typicalValues;
};

} // namespace kiln::host

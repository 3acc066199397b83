// The state that kiln-plan-memory keeps while it rewrites one entry point.

#pragma once

#include "ProgramBuilder.h"
#include "kiln/Dialect/Ops.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/StringMap.h"

#include <optional>

namespace kiln::host {

/// What a tensor has become.
struct Buffer {
  /// Null for a `tensor.empty`.
  Value address;
  /// Of every dimension, static ones too.
  SmallVector<Value> sizes;
  /// The number of the allocation that it lies in; none for inputs and weights.
  std::optional<size_t> allocation = std::nullopt;
};

/// Memory that the program must provide. Until it is placed, a `host.slot`
/// stands for it, and those that need no slot are then replaced.
struct Allocation {
  int64_t first, last;
  /// Holds a result of a branch, or a tensor that a loop carries.
  bool isHome = false;
  /// Only a home is reserved in more than one place.
  SmallVector<SlotOp, 1> slots = {};
  /// Set if it is an output that a kernel writes for the caller.
  Value callerBuffer = nullptr;
};

class Planner {
public:
  Planner(func::FuncOp function, EntryOp entry)
      : function(function), program(entry) {}

  LogicalResult run();

private:
  LogicalResult addInputs();
  LogicalResult convert(llvm::iterator_range<Block::iterator> ops);
  LogicalResult convert(Operation *op);
  void convert(ConstantOp op);
  void convert(ReshapeOp op);
  void convert(kiln::AssertOp op);
  void convert(tensor::CastOp op);
  void convert(kiln::LaunchOp op);
  LogicalResult convert(tensor::DimOp op);
  LogicalResult convert(tensor::ExtractOp op);
  Value placeResult(kiln::LaunchOp op, OpResult result, Value bytes);
  void addOutput(OpOperand &returned, unsigned position);
  void placeInSlots(ArrayRef<Allocation> members);
  void placeInArena(ArrayRef<Allocation> members);

  // Launches that update their operands, in PlanUpdates.cpp.

  LogicalResult convert(tensor::EmptyOp op);
  /// The memory of `old`, if the result that starts as it needs no other.
  Value takeOver(OpOperand &old, OpResult result);

  // State, in PlanState.cpp.

  LogicalResult addState(BlockArgument argument, StringRef name);
  struct StateCopy {
    Location loc;
    Value from, to, bytes;
  };
  /// Checks a state's next value, and says how to store it.
  FailureOr<StateCopy> prepareStore(OpOperand &returned);
  LogicalResult convert(func::ReturnOp op);

  // Launches of which only one runs, in PlanSelects.cpp.

  /// A launch runs only if `condition` equals `holds`.
  struct Guard {
    Value condition;
    bool holds;
    bool operator==(const Guard &) const = default;
  };
  LogicalResult findGuards();
  void runOnlyIf(kiln::LaunchOp launch, Guard guard);
  /// `tasks`, or 0 where the launch is not to run.
  Value applyGuards(kiln::LaunchOp launch, Value tasks);

  // Control flow, in PlanControlFlow.cpp.

  /// The allocation of each value in a list; none for a scalar.
  using Homes = SmallVector<std::optional<size_t>>;
  void convert(AppendOp op);
  LogicalResult convert(scf::IfOp op);
  LogicalResult convert(scf::WhileOp op);
  LogicalResult convertBody(Block &block, Block *target,
                            function_ref<void(OpBuilder)> terminate);
  Homes addHomes(ValueRange values);
  Buffer copyInto(size_t allocation, Value tensor, Buffer buffer);
  /// Copies each of `values` that has a home there, and returns the host values
  /// that stand for them all.
  SmallVector<Value> pass(ValueRange values, const Homes &homes);
  /// Defines `values` by what `pass` gave, at the other side of an edge.
  void receive(ValueRange values, const Homes &homes, ValueRange passed);

  Value lookup(Value scalar) const { return scalars.lookup(scalar); }
  SmallVector<Value> lookup(ValueRange values) const {
    return llvm::map_to_vector(values, [&](Value v) { return lookup(v); });
  }
  Buffer use(Value tensor);
  size_t addAllocation(bool isHome = false);
  Value reserve(Location loc, size_t allocation, Value bytes,
                bool keep = false);
  bool needsSlot(const Allocation &allocation) const;
  static SmallVector<Value> getDynamicSizes(Value tensor, const Buffer &buffer);
  SmallVector<Value> getAllSizes(Value tensor, ValueRange dynamicSizes);
  Value getBytes(Value tensor);
  Value alignBytes(Location loc, Value bytes);
  void require(Location loc, arith::CmpIPredicate predicate, Value lhs,
               Value rhs, StringRef message);

  func::FuncOp function;
  ProgramBuilder program;
  IRMapping scalars;
  DenseMap<Value, Buffer> buffers;
  DenseMap<Operation *, SmallVector<Guard, 2>> guards;
  /// The result of an earlier launch, whose buffer a result takes.
  DenseMap<Value, Value> sharedResults;
  /// The argument for each state's name.
  llvm::StringMap<Value> states;
  /// The tensors that lie in a state which the entry point gives a next value.
  DenseSet<Value> changeable;
  /// In order of `first`.
  SmallVector<Allocation, 0> allocations;
  /// The position, in the function, of the op that is being converted.
  int64_t step = 0;
};

} // namespace kiln::host

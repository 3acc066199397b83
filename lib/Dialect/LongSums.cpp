// Tells long sums from short ones, and cuts up wide concatenations.

#include "kiln/Dialect/LongSums.h"

#include "llvm/ADT/DenseSet.h"

namespace kiln {

bool isLongSum(const Dim &size) {
  constexpr size_t kMaxSymbols = 32;
  llvm::SmallDenseSet<std::pair<Value, int64_t>, 8> symbols;
  size.substitute([&](DimSymbol symbol) {
    symbols.insert({symbol.value, symbol.axis});
    return Dim(1);
  });
  return symbols.size() > kMaxSymbols;
}

Value createConcatTree(OpBuilder &builder, ConcatOp op,
                       function_ref<Shape(Value)> getShape) {
  auto axis = static_cast<int64_t>(op.getAxis());
  if (op.getInputs().size() <= kMaxConcatInputs &&
      !isLongSum(getShape(op)[axis]))
    return {};

  Location loc = op.getLoc();
  auto join = [&](ValueRange run) -> Value {
    Value joined = ConcatOp::create(builder, loc, run, axis);
    Shape shape = getShape(joined);
    if (!isLongSum(shape[axis]))
      return joined;
    // This gives the size its symbol, and ends the kernel.
    return ReshapeOp::create(builder, loc, joined,
                             materialize(builder, loc, shape));
  };
  SmallVector<Value> parts(op.getInputs());
  while (parts.size() > 1) {
    SmallVector<Value> joined, run;
    Dim size;
    for (auto [index, part] : llvm::enumerate(parts)) {
      run.push_back(part);
      size = size + getShape(part)[axis];
      if (index + 1 == parts.size() || run.size() == kMaxConcatInputs ||
          (run.size() > 1 && isLongSum(size))) {
        joined.push_back(join(std::exchange(run, {})));
        size = 0;
      }
    }
    parts = std::move(joined);
  }
  return parts.front();
}

} // namespace kiln

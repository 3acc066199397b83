// Moves accumulators to their totals in scratch, and back.

#include "kiln/Backends/Common/LongSum.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

namespace kiln::codegen {

LongSum::LongSum(KernelBuilder &b, ValueRange sums, Value isLong, Buffer totals,
                 Dim first, Dim pitch)
    : b(b), isLong(isLong), totals(totals), first(std::move(first)),
      pitch(std::move(pitch)), vector(dyn_cast<VectorType>(sums[0].getType())),
      lanes{vector ? vector.getNumElements() : 1} {
  b.when(isLong, [&] {
    for (int64_t index : llvm::seq(std::ssize(sums)))
      b.store(getZero(totals.elementType), totals, locate(index), lanes);
  });
}

Value LongSum::getZero(Type elementType) const {
  return b.make<arith::ConstantOp>(b.getZeroAttr(
      vector ? VectorType::get(lanes.width, elementType) : elementType));
}

Lanes LongSum::locate(int64_t index) const {
  return {first + index * pitch, vector ? 1 : 0};
}

Value LongSum::addTotal(int64_t index, Value sum) const {
  Value total = b.load(totals, locate(index), lanes);
  return b.make<arith::AddFOp>(
      total, b.convert<arith::ExtFOp>(sum, totals.elementType));
}

Values LongSum::spill(ValueRange sums) const {
  return b.branch(
      isLong,
      [&] {
        for (int64_t index : llvm::seq(std::ssize(sums)))
          b.store(addTotal(index, sums[index]), totals, locate(index), lanes);
        return Values(sums.size(), getZero(b.getF32Type()));
      },
      [&] { return Values(sums); });
}

Values LongSum::finish(ValueRange sums) const {
  return b.branch(
      isLong,
      [&] {
        return llvm::map_to_vector(llvm::seq(std::ssize(sums)), [&](int64_t i) {
          return b.convert<arith::TruncFOp>(addTotal(i, sums[i]),
                                            b.getF32Type());
        });
      },
      [&] { return Values(sums); });
}

} // namespace kiln::codegen

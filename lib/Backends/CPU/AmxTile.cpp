// Emits the loop of an AMX tile, in MLIR's amx dialect.

#include "AmxTile.h"

#include "kiln/Dialect/Constants.h"

#include "mlir/Dialect/AMX/AMXDialect.h"

namespace kiln::cpu {

constexpr int64_t kWordBytes = 4;

void AmxTile::multiply(KernelBuilder &b, const Matrix &lhs, const Matrix &rhs,
                       const Matrix &sums, const Dim &steps, int64_t unroll,
                       EachRound eachRound) const {
  auto getType = [&](const Matrix &matrix, int64_t height, int64_t length) {
    return amx::TileType::get(
        {height, length * kWordBytes / getByteWidth(matrix.type)},
        getSignlessType(matrix.type));
  };
  auto locate = [&](const Matrix &matrix, const Dim &row, const Dim &word) {
    int64_t perWord = kWordBytes / getByteWidth(matrix.buffer.elementType);
    return b.materialize(matrix.start + row * matrix.pitch + word * perWord);
  };
  auto load = [&](const Matrix &matrix, Type type, const Dim &row,
                  const Dim &word) {
    Value start = locate(matrix, row, word);
    return b.make<amx::TileLoadOp>(type, matrix.buffer.memref, start,
                                   b.materialize(matrix.pitch));
  };
  Type sumType = getType(sums, kSide, kSide);
  auto multiplyAdd = [&](Value left, Value right, Value sum) {
    return lhs.type.isBF16()
               ? b.make<amx::TileMulFOp>(sumType, left, right, sum)
               : b.make<amx::TileMulIOp>(sumType, left, right, sum,
                                         lhs.type.isUnsignedInteger(),
                                         rhs.type.isUnsignedInteger());
  };

  auto addStep = [&](const Dim &step, int64_t copy, ValueRange carried) {
    if (eachRound && copy == 0)
      eachRound(step);
    // Each operand is loaded just before its first use, since a load must wait
    // for the last product that read its register.
    Values result, columns;
    for (int64_t i : llvm::seq(getHeight())) {
      Value factor =
          load(lhs, getType(lhs, kSide, parts), i * kSide, step * parts);
      for (int64_t v : llvm::seq(vectors)) {
        if (i == 0)
          columns.push_back(
              load(rhs, getType(rhs, parts, kSide), step * parts, v * kSide));
        result.push_back(
            multiplyAdd(factor, columns[v], carried[result.size()]));
      }
    }
    return result;
  };
  Values zeros =
      llvm::map_to_vector(llvm::seq(getHeight() * vectors), [&](int64_t) {
        return b.make<amx::TileZeroOp>(sumType);
      });
  Values totals = b.unrolledLoop(steps, unroll, zeros, addStep);
  for (int64_t i : llvm::seq(std::ssize(totals))) {
    Value start = locate(sums, i / vectors * kSide, i % vectors * kSide);
    amx::TileStoreOp::create(b, sums.buffer.memref, start, totals[i],
                             b.materialize(sums.pitch));
  }
}

} // namespace kiln::cpu

// Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers:
// as easy as 1, 2, 3". It only adds, rotates and xors 32-bit words, which every
// target does in vectors.
//
// The rounds are one `linalg.generic`. As a hundred kiln ops they would be too
// many for one kernel, or else land in the epilogue of a matmul.

#include "kiln/Composite/Random.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <array>

namespace kiln::composite {

using Words = std::array<Value, 2>;

static Value getConstant(ImplicitLocOpBuilder &b, int64_t value, int bits) {
  return arith::ConstantIntOp::create(b, value, bits);
}

static Words split(ImplicitLocOpBuilder &b, Value whole) {
  Value high = arith::ShRUIOp::create(b, whole, getConstant(b, 32, 64));
  return {arith::TruncIOp::create(b, b.getI32Type(), whole),
          arith::TruncIOp::create(b, b.getI32Type(), high)};
}

static Value join(ImplicitLocOpBuilder &b, Words words) {
  Value low = arith::ExtUIOp::create(b, b.getI64Type(), words[0]);
  Value high = arith::ExtUIOp::create(b, b.getI64Type(), words[1]);
  return arith::OrIOp::create(
      b, low, arith::ShLIOp::create(b, high, getConstant(b, 32, 64)));
}

static Value rotateLeft(ImplicitLocOpBuilder &b, Value word, int bits) {
  Value high = arith::ShLIOp::create(b, word, getConstant(b, bits, 32));
  Value low = arith::ShRUIOp::create(b, word, getConstant(b, 32 - bits, 32));
  return arith::OrIOp::create(b, high, low);
}

static Words encrypt(ImplicitLocOpBuilder &b, Words key, Words x) {
  constexpr int kRounds = 20, kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  Value both = arith::XOrIOp::create(b, key[0], key[1]);
  Value keys[] = {
      key[0], key[1],
      arith::XOrIOp::create(b, both, getConstant(b, 0x1BD11BDA, 32))};
  auto addKey = [&](int turn) {
    Value second = arith::AddIOp::create(b, keys[(turn + 1) % 3],
                                         getConstant(b, turn, 32));
    x[0] = arith::AddIOp::create(b, x[0], keys[turn % 3]);
    x[1] = arith::AddIOp::create(b, x[1], second);
  };
  addKey(0);
  for (int round = 0; round < kRounds; ++round) {
    x[0] = arith::AddIOp::create(b, x[0], x[1]);
    x[1] = arith::XOrIOp::create(b, rotateLeft(b, x[1], kRotations[round % 8]),
                                 x[0]);
    if (round % 4 == 3)
      addKey(round / 4 + 1);
  }
  return x;
}

Tensor randomBits(Tensor key, ArrayRef<Dim> shape, const Operand &first) {
  GraphBuilder &b = key.getBuilder();
  Type i64 = b.ops.getI64Type(), ui64 = key.getElementType();
  // This is built only to check the sizes.
  b.getScalar(i64, 0).broadcast(shape);
  Value inputs[] = {key.getValue(),
                    Operand::unify(first, key).first.getValue()};
  if (b.failed())
    return {b};

  SizeList count = b.split(Dim::product(shape));
  Value empty = tensor::EmptyOp::create(b.ops, b.loc, count.constants, ui64,
                                        count.values);
  AffineMap scalar = AffineMap::get(/*dimCount=*/1, 0, b.ops.getContext());
  auto bits = linalg::GenericOp::create(
      b.ops, b.loc, empty.getType(), inputs, empty,
      {scalar, scalar, b.ops.getDimIdentityMap()},
      utils::IteratorType::parallel,
      [&](OpBuilder &builder, Location loc, ValueRange elements) {
        ImplicitLocOpBuilder body(loc, builder);
        // Arithmetic takes signless integers.
        auto as = [&](Type type, Value value) {
          return UnrealizedConversionCastOp::create(body, type, value)
              .getResult(0);
        };
        Value position = arith::IndexCastOp::create(
            body, i64, linalg::IndexOp::create(body, 0));
        Words counter = split(
            body, arith::AddIOp::create(body, position, as(i64, elements[1])));
        Words result =
            encrypt(body, split(body, as(i64, elements[0])), counter);
        linalg::YieldOp::create(body, as(ui64, join(body, result)));
      });
  return Tensor(b, bits.getResult(0)).reshape(shape);
}

} // namespace kiln::composite

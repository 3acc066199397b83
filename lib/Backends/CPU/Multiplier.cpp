// Spells each multiplying instruction for x86, for Arm, or in plain vector ops.

#include "Multiplier.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

namespace kiln::cpu {

using enum Instruction;

// The intrinsics for vectors of 16, 32 and 64 bytes.
constexpr StringRef kMultiplyWords[] = {"sse2.pmadd.wd", "avx2.pmadd.wd",
                                        "avx512.pmaddw.d.512"};
constexpr StringRef kMultiplyBytes[] = {
    "ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"};
constexpr StringRef kDotWords[] = {"avx512.vpdpwssd.128", "avx512.vpdpwssd.256",
                                   "avx512.vpdpwssd.512"};
constexpr StringRef kDotBytes[] = {"avx512.vpdpbusd.128", "avx512.vpdpbusd.256",
                                   "avx512.vpdpbusd.512"};

static int64_t getLanes(Value vector) {
  return cast<VectorType>(vector.getType()).getNumElements();
}

Value reinterpret(KernelBuilder &b, Value vector, Type elementType) {
  int64_t bits =
      getLanes(vector) * getElementTypeOrSelf(vector).getIntOrFloatBitWidth();
  return b.make<vector::BitCastOp>(
      VectorType::get(bits / elementType.getIntOrFloatBitWidth(), elementType),
      vector);
}

static Value call(KernelBuilder &b, const Twine &intrinsic, Type type,
                  ValueRange operands) {
  return LLVM::CallIntrinsicOp::create(b, type, b.getStringAttr(intrinsic),
                                       operands)
      .getResult(0);
}

std::optional<Multiplier> Multiplier::get(Instruction instruction,
                                          const CpuTarget &target) {
  Multiplier found;
  found.instruction = instruction;
  found.vectorBytes = target.vectorBytes;
  found.isX86 = target.hasFeature(target.vectorBytes == 64   ? "avx512bw"
                                  : target.vectorBytes == 32 ? "avx2"
                                                             : "ssse3");
  bool hasVnni =
      found.isX86 &&
      target.hasFeature(target.vectorBytes == 64 ? "avx512vnni" : "avxvnni");
  if (takesBf16(instruction) &&
      !(instruction == AmxBf16 ? target.hasFeature("amx-bf16")
        : found.isX86          ? target.hasFeature("avx512bf16")
                               : target.hasFeature("bf16")))
    return std::nullopt;
  found.isFused = instruction == Fma || takesBf16(instruction) ||
                  (instruction != Popcount && hasVnni) ||
                  (instruction == Dot4 && target.hasFeature("dotprod"));
  if ((instruction == Amx && !target.hasFeature("amx-int8")) ||
      (instruction == Dot4 && !found.isFused && !found.isX86))
    return std::nullopt;
  return found;
}

llvm::Error checkSupport(Instruction instruction, const CpuTarget &target) {
  if (Multiplier::get(instruction, target))
    return llvm::Error::success();
  return llvm::createStringError(
      target.name + " has no instruction `" +
      kInstructionNames[llvm::to_underlying(instruction)] + "`");
}

int64_t Multiplier::getLaneK() const {
  return instruction == Popcount                     ? 32
         : instruction == Dot4 || instruction == Amx ? 4
         : instruction == Fma                        ? 1
                                                     : 2;
}

bool Multiplier::isNarrow() const { return !isFused && instruction != Dot2; }

int64_t Multiplier::countOperations() const {
  // x86 counts bits with two table look-ups.
  if (instruction == Popcount)
    return isX86 ? 8 : 3;
  return isFused ? 1 : isX86 ? 2 : 4;
}

Value Multiplier::callX86(KernelBuilder &b, ArrayRef<StringRef> namesByWidth,
                          int64_t resultBits, ValueRange operands) const {
  return call(b, "llvm.x86." + namesByWidth[llvm::Log2_64(vectorBytes / 16)],
              VectorType::get(8 * vectorBytes / resultBits,
                              b.getIntegerType(resultBits)),
              operands);
}

/// LLVM would reassociate a chain of integer additions and hoist their terms,
/// until the tile no longer fits the registers. An empty statement of assembly
/// on each sum holds them in the order in which they were written.
Value Multiplier::keepInOrder(KernelBuilder &b, Value sum) const {
  if (!isX86)
    return sum;
  return LLVM::InlineAsmOp::create(
             b, sum.getType(), sum, /*asm_string=*/"", "=v,0",
             /*has_side_effects=*/true, /*is_align_stack=*/false,
             LLVM::tailcallkind::TailCallKind::None, LLVM::AsmDialectAttr(),
             ArrayAttr())
      .getRes();
}

/// The sum of each two neighbouring products of 16-bit elements.
Value Multiplier::multiplyPairs(KernelBuilder &b, Value lhs, Value rhs) const {
  if (isX86)
    return callX86(b, kMultiplyWords, 32, {lhs, rhs});
  auto wide = VectorType::get(getLanes(lhs), b.getI32Type());
  Value left = b.make<arith::ExtSIOp>(wide, lhs);
  Value products =
      b.make<arith::MulIOp>(left, b.make<arith::ExtSIOp>(wide, rhs));
  auto takeHalf = [&](int64_t first) {
    return b.make<vector::ShuffleOp>(
        products, products,
        llvm::map_to_vector(llvm::seq(getLanes(lhs) / 2),
                            [&](int64_t lane) { return 2 * lane + first; }));
  };
  Value even = takeHalf(0);
  return b.make<arith::AddIOp>(even, takeHalf(1));
}

Value Multiplier::multiplyAdd(KernelBuilder &b, Value lhs, Value rhs,
                              Value sum) const {
  auto add = [&](Value term) {
    return keepInOrder(b, sum ? b.make<arith::AddIOp>(sum, term) : term);
  };
  if (instruction == Fma)
    return isa<FloatType>(getElementTypeOrSelf(sum))
               ? b.make<vector::FMAOp>(lhs, rhs, sum)
               : b.make<arith::AddIOp>(sum, b.make<arith::MulIOp>(lhs, rhs));

  if (instruction == BfDot) {
    // MLIR's own cast would have its bf16 lowered as integers.
    auto toPairs = [&](Value words) -> Value {
      return LLVM::BitcastOp::create(
          b, VectorType::get(2 * getLanes(words), b.getBF16Type()), words);
    };
    return call(b,
                isX86 ? "llvm.x86.avx512bf16.dpbf16ps.512"
                      : "llvm.aarch64.neon.bfdot",
                sum.getType(), {sum, toPairs(lhs), toPairs(rhs)});
  }

  Type element = instruction == Dot2 ? b.getI16Type() : b.getI8Type();
  lhs = reinterpret(b, lhs, element);
  rhs = reinterpret(b, rhs, element);
  if (instruction == Popcount)
    return add(b.make<math::CtPopOp>(b.make<arith::XOrIOp>(lhs, rhs)));
  if (instruction == Dot2)
    return isFused ? callX86(b, kDotWords, 32, {sum, lhs, rhs})
                   : add(multiplyPairs(b, lhs, rhs));
  if (!isX86)
    return call(b, "llvm.aarch64.neon.sdot", sum.getType(), {sum, rhs, lhs});
  if (!isLhsUnsigned)
    std::swap(lhs, rhs);
  return isFused ? callX86(b, kDotBytes, 32, {sum, lhs, rhs})
                 : add(callX86(b, kMultiplyBytes, 16, {lhs, rhs}));
}

Value Multiplier::widen(KernelBuilder &b, Value narrow, Value sum) const {
  if (instruction == Dot4) {
    Value ones = b.createSplat(b.getI16Type(), 1, getLanes(narrow));
    return keepInOrder(
        b, b.make<arith::AddIOp>(sum, multiplyPairs(b, narrow, ones)));
  }
  // The product gathers a lane's four counts in its highest byte.
  auto splat = [&](int64_t value) {
    return b.createSplat(b.getI32Type(), value, getLanes(sum));
  };
  Value counts = reinterpret(b, narrow, b.getI32Type());
  Value gathered = b.make<arith::MulIOp>(counts, splat(0x01010101));
  return b.make<arith::AddIOp>(sum,
                               b.make<arith::ShRUIOp>(gathered, splat(24)));
}

} // namespace kiln::cpu

// Replaces the multiplying instructions of AVX-512 and AMX by plain arithmetic,
// as Intel's manual defines them, so that a CPU without them can check kernels.

#include "kiln/Backends/CPU/Passes.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Linalg/KernelSignature.h"

#include "mlir/Dialect/AMX/AMXDialect.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace kiln {
#define GEN_PASS_DEF_CPUSPELLOUTPASS
#include "kiln/Backends/CPU/Passes.h.inc"

namespace {
/// An AMX register becomes memory on the stack, with a vector for each row.
class Speller : public ImplicitLocOpBuilder {
public:
  explicit Speller(func::FuncOp kernel)
      : ImplicitLocOpBuilder(kernel.getLoc(), kernel.getContext()),
        kernel(kernel),
        registerType(MemRefType::get(kLanes * kLanes, getI32Type())) {}

  void run() {
    kernel.walk<WalkOrder::PreOrder>([&](Operation *op) {
      setInsertionPoint(op);
      std::optional<Value> replacement = spell(op);
      if (!replacement)
        return WalkResult::advance();
      if (*replacement)
        op->getResult(0).replaceAllUsesWith(*replacement);
      op->erase();
      return WalkResult::skip();
    });
    // What loops carry.
    auto retype = [&](ValueRange values) {
      for (Value value : values)
        if (isa<amx::TileType>(value.getType()))
          value.setType(registerType);
    };
    kernel.walk([&](Operation *op) { retype(op->getResults()); });
    kernel.walk([&](Block *block) { retype(block->getArguments()); });
  }

private:
  static constexpr int64_t kLanes = 16;

  Value index(int64_t value) {
    return arith::ConstantIndexOp::create(*this, value);
  }
  Value splat(Value like, int64_t value) {
    return arith::ConstantOp::create(
        *this, DenseElementsAttr::get(cast<VectorType>(like.getType()),
                                      static_cast<int32_t>(value)));
  }
  Value bitcast(Value vector, Type element) {
    auto type = cast<VectorType>(vector.getType());
    return vector::BitCastOp::create(
        *this,
        VectorType::get(type.getNumElements() * getByteWidth(type) /
                            getByteWidth(element),
                        element),
        vector);
  }

  /// Element `i` of each of the 32-bit `words`, which hold numbers of `type`.
  Value unpack(Value words, int64_t i, Type type) {
    int64_t bits = type.getIntOrFloatBitWidth();
    Value high =
        arith::ShLIOp::create(*this, words, splat(words, 32 - (i + 1) * bits));
    if (type.isBF16())
      return bitcast(arith::AndIOp::create(*this, high, splat(words, -65536)),
                     getF32Type());
    if (type.isUnsignedInteger())
      return arith::ShRUIOp::create(*this, high, splat(words, 32 - bits));
    return arith::ShRSIOp::create(*this, high, splat(words, 32 - bits));
  }

  Value multiplyAdd(Value sums, Value lhs, Type lhsType, Value rhs,
                    Type rhsType) {
    if (lhsType.isBF16())
      sums = bitcast(sums, getF32Type());
    for (int64_t i : llvm::seq(sizeof(int32_t) / getByteWidth(lhsType))) {
      Value left = unpack(lhs, i, lhsType), right = unpack(rhs, i, rhsType);
      if (lhsType.isBF16())
        sums = vector::FMAOp::create(*this, left, right, sums);
      else
        sums = arith::AddIOp::create(*this, sums,
                                     arith::MulIOp::create(*this, left, right));
    }
    return bitcast(sums, getI32Type());
  }

  std::optional<Value> spellCall(LLVM::CallIntrinsicOp call) {
    StringRef name = call.getIntrin();
    Type lhs = name.contains("dpbf16ps")   ? Type(getBF16Type())
               : name.contains("vpdpwssd") ? getI16Type()
               : name.contains("vpdpbusd") ? getIntegerType(8, false)
                                           : Type();
    if (!lhs)
      return std::nullopt;
    auto words = llvm::map_to_vector(call.getArgs(), [&](Value operand) {
      auto cast = operand.getDefiningOp<LLVM::BitcastOp>();
      return bitcast(cast ? cast.getArg() : operand, getI32Type());
    });
    return bitcast(
        multiplyAdd(words[0], words[1], lhs, words[2], getSignlessType(lhs)),
        getElementTypeOrSelf(call.getResult(0)));
  }

  void loop(int64_t count, function_ref<void(Value)> body) {
    auto op = scf::ForOp::create(*this, index(0), index(count), index(1));
    InsertionGuard guard(*this);
    setInsertionPointToStart(op.getBody());
    body(op.getInductionVar());
  }
  Value locate(Value start, Value row, Value pitch) {
    return arith::AddIOp::create(*this, start,
                                 arith::MulIOp::create(*this, row, pitch));
  }
  Value getRow(Value matrix, Value row) {
    return vector::LoadOp::create(*this, VectorType::get(kLanes, getI32Type()),
                                  matrix, locate(index(0), row, index(kLanes)));
  }
  void setRow(Value matrix, Value row, Value words) {
    vector::StoreOp::create(*this, words, matrix,
                            locate(index(0), row, index(kLanes)));
  }

  /// A register with so many `rows`, each of which `get` gives.
  Value fill(amx::TileType type, function_ref<Value(Value row)> get) {
    auto entry = OpBuilder::atBlockBegin(&kernel.front());
    Value matrix = memref::AllocaOp::create(entry, getLoc(), registerType);
    shapes[matrix] = type;
    loop(type.getShape()[0], [&](Value row) { setRow(matrix, row, get(row)); });
    return matrix;
  }

  /// The sums change in place, as those of the instruction do.
  Value multiply(Operation *op, bool isLhsUnsigned, bool isRhsUnsigned) {
    Value lhs = op->getOperand(0), rhs = op->getOperand(1);
    Value sums = op->getOperand(2);
    sums.setType(registerType);
    auto getNumbers = [&](bool isUnsigned) -> Type {
      return isUnsigned ? getIntegerType(8, false)
                        : shapes[lhs].getElementType();
    };
    loop(shapes[lhs].getShape()[0], [&](Value row) {
      loop(shapes[rhs].getShape()[0], [&](Value part) {
        Value before = getRow(sums, row);
        Value word = vector::BroadcastOp::create(
            *this, before.getType(),
            memref::LoadOp::create(*this, lhs,
                                   locate(part, row, index(kLanes))));
        setRow(sums, row,
               multiplyAdd(before, word, getNumbers(isLhsUnsigned),
                           getRow(rhs, part), getNumbers(isRhsUnsigned)));
      });
    });
    return sums;
  }

  /// None if `op` stays, and null if it has no result.
  std::optional<Value> spell(Operation *op) {
    return llvm::TypeSwitch<Operation *, std::optional<Value>>(op)
        .Case([&](LLVM::CallIntrinsicOp call) { return spellCall(call); })
        .Case([&](amx::TileZeroOp zero) {
          return fill(zero.getTileType(), [&](Value) -> Value {
            return arith::ConstantOp::create(
                *this, getZeroAttr(VectorType::get(kLanes, getI32Type())));
          });
        })
        .Case([&](amx::TileLoadOp load) {
          amx::TileType type = load.getTileType();
          Type stored = load.getMemRefType().getElementType();
          int64_t bytes =
              type.getShape()[1] * getByteWidth(type.getElementType());
          return fill(type, [&](Value row) {
            Value elements = vector::LoadOp::create(
                *this, VectorType::get(bytes / getByteWidth(stored), stored),
                load.getBase(),
                locate(load.getIndices()[0], row, load.getStride()));
            return bitcast(elements, getI32Type());
          });
        })
        .Case([&](amx::TileStoreOp store) {
          Value matrix = store->getOperand(2);
          matrix.setType(registerType);
          loop(kLanes, [&](Value row) {
            vector::StoreOp::create(
                *this,
                bitcast(getRow(matrix, row),
                        store.getMemRefType().getElementType()),
                store.getBase(),
                locate(store.getIndices()[0], row, store.getStride()));
          });
          return Value();
        })
        .Case([&](amx::TileMulIOp product) {
          return multiply(op, product.getIsZextLhs(), product.getIsZextRhs());
        })
        .Case([&](amx::TileMulFOp) { return multiply(op, false, false); })
        .Default(std::nullopt);
  }

  func::FuncOp kernel;
  MemRefType registerType;
  DenseMap<Value, amx::TileType> shapes;
};

struct CpuSpellOutPass : impl::CpuSpellOutPassBase<CpuSpellOutPass> {
  void runOnOperation() override {
    for (func::FuncOp kernel : getKernels(getOperation())) {
      Speller(kernel).run();
      eraseDeadOps(kernel);
    }
  }
};
} // namespace

} // namespace kiln

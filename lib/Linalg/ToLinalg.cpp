// The pass that lowers kiln ops to linalg, and its lowering of the ops that
// move elements: through indexing maps where those can say it, and otherwise
// through `tensor.extract`.

#include "LinalgBuilder.h"

#include "kiln/Dialect/Program.h"
#include "kiln/Linalg/Passes.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

namespace kiln {
#define GEN_PASS_DEF_TOLINALGPASS
#include "kiln/Linalg/Passes.h.inc"

using enum arith::CmpIPredicate;

/// A tensor like `result` whose elements are those that `source` reads.
static Value copy(LinalgBuilder &b, Value result, const Access &source) {
  return b.createMap(b.getSizes(result), getElementTypeOrSelf(result), source,
                     [](ValueRange x) { return x[0]; });
}

/// A tensor like `result` whose elements `compute` makes from their indices.
static Value generate(LinalgBuilder &b, Value result,
                      function_ref<Value(MutableArrayRef<Value>)> compute) {
  Sizes sizes = b.getSizes(result);
  return b.createMap(sizes, getElementTypeOrSelf(result), {}, [&](ValueRange) {
    SmallVector<Value> indices = b.createLoopIndices(std::ssize(sizes));
    return compute(indices);
  });
}

static Value fill(LinalgBuilder &b, Value result, TypedAttr value) {
  return b.createMap(b.getSizes(result), value.getType(), {},
                     [&](ValueRange) { return b.createConstant(value); });
}

static Value lower(LinalgBuilder &b, TransposeOp op) {
  Indices indices(op.getType().getRank());
  for (auto [loop, axis] : llvm::enumerate(op.getPermutation()))
    indices[axis] = b.getAffineDimExpr(loop);
  return copy(b, op, {op.getInput(), indices});
}

static Value lower(LinalgBuilder &b, BroadcastOp op) {
  Shape from = b.getShape(op.getInput()), to = b.getShape(op);
  size_t added = to.size() - from.size();
  Indices indices;
  // For each size that may or may not be 1 when the model runs, 0 if it is and
  // otherwise 1. Null for the others.
  SmallVector<Value> steps;
  for (auto [axis, size] : llvm::enumerate(from)) {
    bool isKept = size == to[added + axis];
    indices.push_back(size == 1 && !isKept ? b.getAffineConstantExpr(0)
                                           : b.getAffineDimExpr(added + axis));
    steps.push_back(isKept || size.isConstant()
                        ? Value()
                        : b.materialize(Dim::min(Dim::max(size - 1, 0), 1)));
  }
  if (llvm::none_of(steps, llvm::identity()))
    return copy(b, op, {op.getInput(), indices});
  return generate(b, op, [&](MutableArrayRef<Value> position) {
    position = position.drop_front(added);
    for (auto [index, size, step] : llvm::zip_equal(position, from, steps))
      if (size == 1)
        index = b.materialize(0);
      else if (step)
        index = b.make<arith::MulIOp>(index, step);
    return b.createExtract(op.getInput(), position);
  });
}

/// The indexing map of a slice. There is none for a dynamic offset, nor for a
/// prefix, since linalg takes a bare `d0` to span its whole dimension.
static std::optional<Indices> getSliceIndices(LinalgBuilder &b, SliceOp op) {
  if (!op.getOffsets().empty())
    return std::nullopt;
  Indices indices = b.getLoops(op.getType().getRank());
  for (auto [index, offset, stride, size, extent] :
       llvm::zip_equal(indices, op.getStaticOffsets(), op.getStrides(),
                       b.getShape(op), b.getShape(op.getInput()))) {
    index = size == 1 && extent != 1 ? b.getAffineConstantExpr(offset)
                                     : index * stride + offset;
    if (isa<AffineDimExpr>(index) && size != extent)
      return std::nullopt;
  }
  return indices;
}

static Value lower(LinalgBuilder &b, SliceOp op) {
  if (std::optional<Indices> indices = getSliceIndices(b, op))
    return copy(b, op, {op.getInput(), *indices});
  return generate(b, op, [&](MutableArrayRef<Value> indices) {
    for (auto [index, offset, stride] :
         llvm::zip_equal(indices, op.getMixedOffsets(), op.getStrides())) {
      if (stride != 1)
        index = b.make<arith::MulIOp>(index, b.materialize(stride));
      if (!isZeroInteger(offset))
        index = b.make<arith::AddIOp>(
            index, getValueOrCreateConstantIndexOp(b, b.getLoc(), offset));
    }
    return b.createExtract(op.getInput(), indices);
  });
}

/// Whether the kernel can store the input straight into its padded result.
static bool padsInPlace(PadOp op) {
  return isInKernel(op) && op.getLow().empty() && op.getHigh().empty() &&
         llvm::any_of(op->getUsers(), llvm::IsaPred<func::ReturnOp>);
}

static Value lower(LinalgBuilder &b, PadOp op) {
  if (padsInPlace(op)) {
    Value value =
        b.toElement(b.createConstant(op.getValue()), op.getValue().getType());
    return b.make<tensor::PadOp>(op.getType(), op.getInput(), op.getMixedLow(),
                                 op.getMixedHigh(), value);
  }
  auto getDims = [&](ArrayRef<OpFoldResult> amounts) {
    return llvm::map_to_vector<4>(
        amounts, [&](OpFoldResult amount) { return b.getDim(amount); });
  };
  return b.createPad(op.getInput(), getDims(op.getMixedLow()),
                     getDims(op.getMixedHigh()), b.getSizes(op), op.getValue());
}

/// Reads whichever of `inputs` holds `indices`, by bisecting their `starts`
/// along `axis`. A null start is 0.
static Value readPart(LinalgBuilder &b, ValueRange inputs,
                      ArrayRef<Value> starts, ArrayRef<Value> indices,
                      size_t axis) {
  if (inputs.size() == 1) {
    SmallVector<Value> local(indices);
    if (starts[0])
      local[axis] = b.make<arith::SubIOp>(local[axis], starts[0]);
    return b.createExtract(inputs[0], local);
  }
  size_t half = inputs.size() / 2;
  return b.createIf(
      b.make<arith::CmpIOp>(slt, indices[axis], starts[half]),
      getElementTypeOrSelf(inputs[0]),
      [&] {
        return readPart(b, inputs.take_front(half), starts.take_front(half),
                        indices, axis);
      },
      [&] {
        return readPart(b, inputs.drop_front(half), starts.drop_front(half),
                        indices, axis);
      });
}

static Value lower(LinalgBuilder &b, ConcatOp op) {
  SmallVector<Value> starts{Value()};
  Dim start = 0;
  for (Value input : op.getInputs().drop_back()) {
    start = start + b.getShape(input)[op.getAxis()];
    starts.push_back(b.materialize(start));
  }
  return generate(b, op, [&](MutableArrayRef<Value> indices) {
    return readPart(b, op.getInputs(), starts, indices, op.getAxis());
  });
}

/// The host rejects an index that is out of range; the clamp keeps a kernel
/// within its buffer even so.
static Value lower(LinalgBuilder &b, GatherOp op) {
  size_t axis = op.getAxis();
  int64_t rank = op.getType().getRank();
  int64_t indexRank = getTensorType(op.getIndices()).getRank();
  Dim extent = b.getShape(op.getInput())[axis];
  Value size = b.materialize(extent),
        last = b.materialize(Dim::max(extent - 1, 0));
  Indices lookup(ArrayRef<AffineExpr>(b.getLoops(rank)).slice(axis, indexRank));

  auto body = [&](ValueRange x) {
    Value zero = b.materialize(0);
    Value index = b.make<arith::IndexCastOp>(b.getIndexType(), x[0]);
    Value isNegative = b.make<arith::CmpIOp>(slt, index, zero);
    index = b.make<arith::SelectOp>(isNegative,
                                    b.make<arith::AddIOp>(index, size), index);
    index = b.make<arith::MinUIOp>(index, last);
    SmallVector<Value> indices;
    for (int64_t loop : llvm::seq(rank))
      if (!llvm::is_contained(lookup, b.getAffineDimExpr(loop)))
        indices.push_back(b.make<linalg::IndexOp>(loop));
    indices.insert(indices.begin() + axis, index);
    return b.createExtract(op.getInput(), indices);
  };
  return b.createMap(b.getSizes(op), op.getType().getElementType(),
                     Access{op.getIndices(), lookup}, body);
}

static Value lower(LinalgBuilder &b, IotaOp op) {
  auto sizes = getValueOrCreateConstantIndexOp(b, b.getLoc(), b.getSizes(op));
  return generate(b, op, [&](MutableArrayRef<Value> indices) {
    Value position = indices.empty() ? b.materialize(0) : indices[0];
    for (size_t axis = 1; axis < indices.size(); ++axis)
      position = b.make<arith::AddIOp>(
          b.make<arith::MulIOp>(position, sizes[axis]), indices[axis]);
    return b.make<arith::IndexCastOp>(b.getI64Type(), position);
  });
}

static Value lower(LinalgBuilder &b, SizesOp op) {
  return generate(b, op, [&](MutableArrayRef<Value> indices) {
    auto sizes =
        getValueOrCreateConstantIndexOp(b, b.getLoc(), op.getMixedSizes());
    Value chosen = sizes[0];
    for (int64_t i : llvm::seq<int64_t>(1, std::ssize(sizes)))
      chosen = b.make<arith::SelectOp>(
          b.make<arith::CmpIOp>(eq, indices[0], b.materialize(i)), sizes[i],
          chosen);
    return b.make<arith::IndexCastOp>(b.getI64Type(), chosen);
  });
}

static Value lowerOp(LinalgBuilder &b, Operation *op) {
  // Linalg's verifier would check the indices of iterations that never run.
  RankedTensorType type = getTensorType(op->getResult(0));
  if (llvm::is_contained(type.getShape(), 0))
    return fill(b, op->getResult(0), b.getZeroAttr(type.getElementType()));
  if (Value result = lowerConversionOp(b, op))
    return result;
  if (Value result = lowerElementwiseOp(b, op))
    return result;
  if (Value result = lowerLayerOp(b, op))
    return result;
  return llvm::TypeSwitch<Operation *, Value>(op)
      .Case<TransposeOp, BroadcastOp, SliceOp, PadOp, ConcatOp, GatherOp,
            IotaOp, SizesOp>([&](auto mover) { return lower(b, mover); });
}

namespace {
struct ToLinalgPass : impl::ToLinalgPassBase<ToLinalgPass> {
  using Base::Base;

  /// The value that replaces `op`, or null if it stays.
  Value getReplacement(Operation *op, ShapeAnalysis &shapes) {
    LinalgBuilder b(op, shapes, widenSums);
    if (auto dim = dyn_cast<tensor::DimOp>(op))
      return dim.getSource().getDefiningOp() && dim.getConstantIndex()
                 ? b.materialize(b.getDim(dim.getResult()))
                 : Value();
    if (!isa<ShapedOpInterface>(op) || isa<ReshapeOp, AppendOp>(op) ||
        op->hasTrait<Sequential>() ||
        (isa<AttentionOp>(op) && !expandAttention))
      return {};
    return lowerOp(b, op);
  }

  void lowerBlock(Block &block) {
    ShapeAnalysis shapes;
    IRRewriter rewriter(&getContext(), &shapes);
    auto lower = [&](Operation *op) {
      if (isa<QuantizeOp>(op) && op->use_empty())
        rewriter.eraseOp(op);
      else if (Value replacement = getReplacement(op, shapes))
        rewriter.replaceOp(op, replacement);
    };
    // These look at the op that they undo, so it must still be there.
    for (auto op : llvm::make_early_inc_range(block.getOps<DequantizeOp>()))
      lower(op);
    for (Operation &op : llvm::make_early_inc_range(block))
      lower(&op);

    // A kernel holds no data, so it computes the splats that it still needs.
    for (auto op : llvm::make_early_inc_range(block.getOps<ConstantOp>())) {
      auto splat = dyn_cast<SplatElementsAttr>(op.getValue());
      LinalgBuilder b(op, shapes);
      if (op.use_empty())
        rewriter.eraseOp(op);
      else if (splat && isInKernel(op))
        rewriter.replaceOp(op, fill(b, op, splat.getSplatValue<TypedAttr>()));
    }
  }

  void runOnOperation() override {
    getOperation()->walk<WalkOrder::PreOrder>([&](func::FuncOp function) {
      for (Block *block : getProgramBlocks(function))
        lowerBlock(*block);
      return WalkResult::skip();
    });
  }
};
} // namespace

} // namespace kiln

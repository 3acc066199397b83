// Moves the padding of convolutions and poolings into the kernel that produces
// their input, which then stores its result inside a border.

#include "Fusion.h"

#include "kiln/Dialect/Constants.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/TypeSwitch.h"

namespace kiln {

/// Has the producer of `pad`'s input write into the padded buffer, and its
/// other users read their part of that.
static void padInPlace(PadOp pad) {
  Value input = pad.getInput();
  Operation *producer = input.getDefiningOp();
  if (!producer || !(isAnchor(producer) || isPointwise(producer)) ||
      !llvm::all_of(input.getUsers(), [&](Operation *user) {
        return isa<ShapedOpInterface>(user) && !isa<ReshapeOp>(user) &&
               user->getBlock() == producer->getBlock();
      }))
    return;
  OpBuilder builder(pad.getContext());
  pad->setAttr(kInPlaceAttr, builder.getUnitAttr());
  pad->moveAfter(producer);
  if (input.hasOneUse())
    return;

  builder.setInsertionPointAfter(pad);
  RankedTensorType type = getTensorType(input);
  SmallVector<OpFoldResult> sizes =
      tensor::getMixedSizes(builder, pad.getLoc(), input);
  Value interior =
      SliceOp::create(builder, pad.getLoc(), pad, pad.getMixedLow(), sizes,
                      SmallVector<int64_t>(type.getRank(), 1));
  input.replaceUsesWithIf(interior, [&](OpOperand &use) {
    return use.getOwner() != pad && !isa<tensor::DimOp>(use.getOwner());
  });
}

template <typename WindowOp>
static PadOp extractBorder(WindowOp op) {
  ArrayRef<int64_t> pads = op.getPads();
  if (llvm::all_of(pads, [](int64_t pad) { return pad == 0; }))
    return {};
  // A border for a window of any size, as a global pooling may be spelled,
  // would take far more memory than the image.
  constexpr int64_t kWidestBorder = 128;
  if (isa<PoolOp>(op) && *llvm::max_element(pads) > kWidestBorder)
    return {};
  SmallVector<int64_t> low(op.getType().getRank()), high(low);
  for (int64_t i : llvm::seq(op.getSpatialRank())) {
    low[op.getFirstSpatialAxis() + i] = pads[i];
    high[op.getFirstSpatialAxis() + i] = pads[op.getSpatialRank() + i];
  }
  TypedAttr value = op.getBorderValue();
  op.setPads(SmallVector<int64_t>(pads.size()));

  for (Operation *user : op.getInput().getUsers()) {
    auto twin = dyn_cast<PadOp>(user);
    if (twin && twin.getStaticLow() == ArrayRef(low) &&
        twin.getStaticHigh() == ArrayRef(high) && twin.getValue() == value &&
        twin->getBlock() == op->getBlock() && twin->isBeforeInBlock(op)) {
      op.getInputMutable().set(twin);
      return {};
    }
  }
  OpBuilder builder(op);
  auto pad = PadOp::create(builder, op.getLoc(), op.getInput(), ValueRange(),
                           low, ValueRange(), high, value);
  op.getInputMutable().set(pad);
  return pad;
}

/// pad(transpose(x))  ->  transpose(pad(x)), where the transpose would leave
/// rows too short to copy quickly, as for an RGB image. The convolution reads
/// through the transpose at no cost.
static LogicalResult padBeforeTranspose(PadOp pad) {
  constexpr int64_t kShortRow = 8;
  auto transpose = pad.getInput().getDefiningOp<TransposeOp>();
  int64_t row = pad.getType().getShape().back();
  if (!transpose || ShapedType::isDynamic(row) || row >= kShortRow)
    return failure();
  OpBuilder builder(pad);
  SmallVector<int64_t> inverse =
      invertPermutationVector(transpose.getPermutation());
  Value padded = PadOp::create(builder, pad.getLoc(), transpose.getInput(),
                               applyPermutation(pad.getMixedLow(), inverse),
                               applyPermutation(pad.getMixedHigh(), inverse),
                               pad.getValue());
  pad->replaceAllUsesWith(TransposeOp::create(
      builder, transpose.getLoc(), padded, transpose.getPermutation()));
  pad.erase();
  return success();
}

static bool isDepthwise(Operation *op) {
  auto conv = dyn_cast<ConvOp>(op);
  return conv && conv.getGroups() > 1 &&
         getTensorType(conv.getWeight()).getDimSize(1) == 1 &&
         conv.getChannelAxis() == conv.getType().getRank() - 1;
}

/// Lengthens pixels that would lie a multiple of 512 bytes apart by a cache
/// line. Otherwise the many that a depthwise convolution reads a vector of
/// compete for a few sets of the first cache.
static PadOp skewPixels(PadOp pad) {
  constexpr int64_t kCriticalBytes = 512, kLineBytes = 64;
  RankedTensorType type = pad.getType();
  int64_t bytes = getByteWidth(type), channels = type.getShape().back();
  if (!llvm::all_of(pad->getUsers(), isDepthwise) ||
      ShapedType::isDynamic(channels) || channels == 0 ||
      channels * bytes % kCriticalBytes != 0 ||
      pad.getStaticLow().back() != 0 || pad.getStaticHigh().back() != 0)
    return pad;
  OpBuilder builder(pad);
  SmallVector<OpFoldResult> high = pad.getMixedHigh();
  high.back() = builder.getIndexAttr(kLineBytes / bytes);
  auto skewed = PadOp::create(builder, pad.getLoc(), pad.getInput(),
                              pad.getMixedLow(), high, pad.getValue());
  SmallVector<OpFoldResult> sizes =
      tensor::getMixedSizes(builder, pad.getLoc(), skewed);
  sizes.back() = builder.getIndexAttr(channels);
  pad->replaceAllUsesWith(SliceOp::create(
      builder, pad.getLoc(), skewed,
      SmallVector<OpFoldResult>(type.getRank(), builder.getIndexAttr(0)), sizes,
      SmallVector<int64_t>(type.getRank(), 1)));
  pad.erase();
  return skewed;
}

void extractPadding(func::FuncOp function) {
  SmallVector<PadOp> pads;
  function.walk([&](Operation *op) {
    llvm::TypeSwitch<Operation *>(op).Case<ConvOp, QuantizedConvOp, PoolOp>(
        [&](auto window) { pads.push_back(extractBorder(window)); });
  });
  for (PadOp pad : pads)
    if (pad && failed(padBeforeTranspose(pad)))
      padInPlace(skewPixels(pad));
}

} // namespace kiln

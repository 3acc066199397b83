// Converts between constant attributes and the bytes they hold.

#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/Ops.h"

#include "mlir/IR/DialectResourceBlobManager.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/xxhash.h"

namespace kiln {

/// Constants up to this size are `dense`, which is readable and deduplicated.
constexpr int64_t kMaxInlineElements = 64;

int64_t getByteWidth(Type elementOrTensorType) {
  return llvm::divideCeil(
      getElementTypeOrSelf(elementOrTensorType).getIntOrFloatBitWidth(), 8);
}

static APInt loadBits(const ConstantData &data, int64_t index) {
  int64_t width = getByteWidth(data.type);
  uint64_t bits = 0;
  std::memcpy(&bits, data.bytes.data() + (data.isSplat ? 0 : index) * width,
              width);
  return {static_cast<unsigned>(8 * width), bits};
}

int64_t ConstantData::getInteger(int64_t index) const {
  APInt bits = loadBits(*this, index);
  return type.getElementType().isUnsignedInteger()
             ? static_cast<int64_t>(bits.getZExtValue())
             : bits.getSExtValue();
}

double ConstantData::getDouble(int64_t index) const {
  APInt bits = loadBits(*this, index);
  if (auto floatType = dyn_cast<FloatType>(type.getElementType()))
    return APFloat(floatType.getFloatSemantics(), bits).convertToDouble();
  return bits.roundToDouble(!type.getElementType().isUnsignedInteger());
}

ConstantData getConstantData(ElementsAttr attribute) {
  auto type = cast<RankedTensorType>(attribute.getType());
  if (auto resource = dyn_cast<DenseResourceElementsAttr>(attribute))
    return {type, resource.getData()};
  auto dense = cast<DenseElementsAttr>(attribute);
  bool isSplat = dense.isSplat() && !dense.empty();
  if (!type.getElementType().isInteger(1))
    return {type, dense.getRawData(), isSplat};

  // Dense booleans are packed eight to a byte.
  auto values = dense.getValues<bool>();
  auto bytes = std::make_shared<SmallVector<char>>(
      values.begin(), isSplat ? values.begin() + 1 : values.end());
  return {type, *bytes, isSplat, bytes};
}

std::optional<ConstantData> getConstantData(Value tensor) {
  if (auto constant = tensor.getDefiningOp<ConstantOp>())
    return getConstantData(constant.getValue());
  return std::nullopt;
}

std::optional<double> getSplatValue(Value tensor) {
  std::optional<ConstantData> data = getConstantData(tensor);
  if (!data || !data->isSplat)
    return std::nullopt;
  return data->getDouble(0);
}

/// Distinct names spare the blob manager a linear search for a free one.
static std::string getBlobName(ArrayRef<char> bytes) {
  StringRef start = StringRef(bytes.data(), bytes.size()).take_front(256);
  return "w" + llvm::utohexstr(llvm::xxh3_64bits(start) & 0xffffff,
                               /*LowerCase=*/true);
}

ElementsAttr getConstantAttr(RankedTensorType type, AsmResourceBlob blob) {
  ArrayRef<char> bytes = blob.getData();
  size_t width = getByteWidth(type);
  bool isSplat =
      !bytes.empty() && bytes.drop_front(width) == bytes.drop_back(width);
  if (isSplat)
    bytes = bytes.take_front(width);
  else if (type.getNumElements() > kMaxInlineElements)
    return DenseResourceElementsAttr::get(type, getBlobName(bytes),
                                          std::move(blob));
  if (type.getElementType().isInteger(1))
    return DenseElementsAttr::get(type, SmallVector<bool>(bytes));
  return DenseElementsAttr::getFromRawBuffer(type, bytes);
}

ElementsAttr getConstantAttr(RankedTensorType type,
                             function_ref<void(MutableArrayRef<char>)> fill) {
  AsmResourceBlob blob = HeapAsmResourceBlob::allocate(
      type.getNumElements() * getByteWidth(type), /*align=*/64);
  fill(blob.getMutableData());
  return getConstantAttr(type, std::move(blob));
}

TypedAttr getScalarAttr(Type elementType, double value) {
  if (isa<FloatType>(elementType))
    return FloatAttr::get(elementType, value);
  APInt bits(64, static_cast<int64_t>(value), /*isSigned=*/true);
  return IntegerAttr::get(elementType,
                          bits.trunc(elementType.getIntOrFloatBitWidth()));
}

Value createScalar(OpBuilder &builder, Location loc, TypedAttr value) {
  auto type = RankedTensorType::get({}, value.getType());
  return ConstantOp::create(builder, loc,
                            DenseElementsAttr::get(type, Attribute(value)));
}

Value createScalar(OpBuilder &builder, Location loc, Type elementType,
                   double value) {
  return createScalar(builder, loc, getScalarAttr(elementType, value));
}

void releaseDeadBlobs(ModuleOp module) {
  DenseSet<StringRef> live;
  module.walk([&](Operation *op) {
    op->getAttrDictionary().walk([&](DenseResourceElementsAttr resource) {
      live.insert(resource.getRawHandle().getKey());
    });
  });
  auto &blobs =
      DenseResourceElementsHandle::getManagerInterface(module.getContext());
  SmallVector<StringRef> dead;
  blobs.getBlobManager().getBlobMap([&](const auto &entries) {
    for (const auto &entry : entries)
      if (entry.second.getBlob() && !live.contains(entry.first()))
        dead.push_back(entry.first());
  });
  for (StringRef key : dead)
    blobs.update(key, AsmResourceBlob());
}

} // namespace kiln

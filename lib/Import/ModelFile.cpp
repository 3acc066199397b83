// Parses an ONNX file and reads its tensors.
//
// Protobuf copies every string that it parses. So a first pass over the wire
// format replaces each tensor's `raw_data` with its place in the file, and
// protobuf sees only the small remainder.

#include "ModelFile.h"
#include "kiln/Composite/NarrowTypes.h"
#include "kiln/Dialect/Shapes.h"
#include "kiln/Import/onnx.pb.h"

#include "llvm/Support/DataExtractor.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/LEB128.h"
#include "llvm/Support/Path.h"

#include <cstring>

namespace kiln::onnx {

using llvm::createStringError;
using llvm::Error;
using llvm::Expected;
using proto::TensorProto;

Expected<Type> getElementType(int64_t dataType, MLIRContext *context) {
  Builder builder(context);
  auto getUnsigned = [&](unsigned width) {
    return builder.getIntegerType(width, /*isSigned=*/false);
  };
  const std::pair<int64_t, Type> types[] = {
      {TensorProto::DOUBLE, builder.getF64Type()},
      {TensorProto::FLOAT, builder.getF32Type()},
      {TensorProto::FLOAT16, builder.getF16Type()},
      {TensorProto::BFLOAT16, builder.getBF16Type()},
      {TensorProto::BOOL, builder.getI1Type()},
      {TensorProto::INT8, builder.getI8Type()},
      {TensorProto::INT16, builder.getI16Type()},
      {TensorProto::INT32, builder.getI32Type()},
      {TensorProto::INT64, builder.getI64Type()},
      {TensorProto::UINT8, getUnsigned(8)},
      {TensorProto::UINT16, getUnsigned(16)},
      {TensorProto::UINT32, getUnsigned(32)},
      {TensorProto::UINT64, getUnsigned(64)},
      {TensorProto::FLOAT8E4M3FN, Float8E4M3FNType::get(context)},
      {TensorProto::FLOAT8E4M3FNUZ, Float8E4M3FNUZType::get(context)},
      {TensorProto::FLOAT8E5M2, Float8E5M2Type::get(context)},
      {TensorProto::FLOAT8E5M2FNUZ, Float8E5M2FNUZType::get(context)},
      {TensorProto::FLOAT8E8M0, Float8E8M0FNUType::get(context)},
      {TensorProto::FLOAT6E2M3, Float6E2M3FNType::get(context)},
      {TensorProto::FLOAT6E3M2, Float6E3M2FNType::get(context)},
      {TensorProto::FLOAT4E2M1, Float4E2M1FNType::get(context)},
      {TensorProto::INT4, builder.getI4Type()},
      {TensorProto::INT2, builder.getI2Type()},
      {TensorProto::UINT4, getUnsigned(4)},
      {TensorProto::UINT2, getUnsigned(2)}};
  for (auto [code, type] : types)
    if (code == dataType)
      return type;
  std::string name =
      llvm::isInt<32>(dataType) && TensorProto::DataType_IsValid(dataType)
          ? StringRef(TensorProto::DataType_Name(dataType)).lower()
          : std::to_string(dataType);
  return createStringError("element type " + name + " is not supported");
}

Type getNarrowType(int64_t dataType, MLIRContext *context) {
  std::optional<Type> type =
      llvm::expectedToOptional(getElementType(dataType, context));
  return type && composite::isNarrow(*type) ? *type : Type();
}

ElementsAttr unpackFields(RankedTensorType type, const ConstantData &packed,
                          int64_t bits, int flipped, int offset) {
  return getConstantAttr(type, [&](MutableArrayRef<char> bytes) {
    int mask = (1 << bits) - 1;
    for (int64_t i : llvm::seq(std::ssize(bytes))) {
      int64_t first = (i * bits) >> 3, shift = (i * bits) & 7;
      int field = packed.load<uint8_t>(first) >> shift;
      if (shift + bits > 8)
        field |= packed.load<uint8_t>(first + 1) << (8 - shift);
      bytes.data()[i] = static_cast<char>(((field & mask) ^ flipped) - offset);
    }
  });
}

Error checkShape(ArrayRef<int64_t> shape) {
  if (std::ssize(shape) > kMaxRank)
    return createStringError("its rank is above " + Twine(kMaxRank));
  // The margin leaves room to count bytes, as the dialect's verifier does.
  int64_t scaledElements = 1 << 16;
  for (int64_t size : shape)
    if (size < 0 ||
        llvm::MulOverflow(scaledElements, std::max<int64_t>(size, 1),
                          scaledElements))
      return createStringError("its shape is negative or too large");
  return Error::success();
}

//===----------------------------------------------------------------------===//
// The wire format
//===----------------------------------------------------------------------===//

namespace {
/// What stands in for a tensor's `raw_data`.
struct Extent {
  uint64_t offset, length;
};

/// What a length-delimited field holds, where it can lead to `raw_data`.
enum class Part { Model, Function, Graph, Node, Attribute, Tensor, Raw };

struct Nesting {
  Part parent;
  uint64_t field;
  Part child;
};

enum WireType { Varint = 0, Fixed64 = 1, Delimited = 2, Fixed32 = 5 };
} // namespace

static std::optional<Part> getChild(Part parent, uint64_t field) {
  using namespace proto;
  using enum Part;
  static constexpr Nesting nestings[] = {
      {Model, ModelProto::kGraphFieldNumber, Graph},
      {Model, ModelProto::kFunctionsFieldNumber, Function},
      {Function, FunctionProto::kNodeFieldNumber, Node},
      {Function, FunctionProto::kAttributeProtoFieldNumber, Attribute},
      {Graph, GraphProto::kNodeFieldNumber, Node},
      {Graph, GraphProto::kInitializerFieldNumber, Tensor},
      {Node, NodeProto::kAttributeFieldNumber, Attribute},
      {Attribute, AttributeProto::kTFieldNumber, Tensor},
      {Attribute, AttributeProto::kGFieldNumber, Graph},
      {Tensor, TensorProto::kRawDataFieldNumber, Raw}};
  for (const Nesting &nesting : nestings)
    if (nesting.parent == parent && nesting.field == field)
      return nesting.child;
  return std::nullopt;
}

/// Encodes `bytes`, a part of `file`, with an Extent for each `raw_data`.
static std::optional<std::string> cutRawData(StringRef file, StringRef bytes,
                                             Part part, int depth = 0) {
  constexpr int kMaxDepth = 100;
  if (part == Part::Raw) {
    Extent extent{static_cast<uint64_t>(bytes.data() - file.data()),
                  bytes.size()};
    return std::string(reinterpret_cast<const char *>(&extent), sizeof extent);
  }
  std::string result;
  llvm::raw_string_ostream out(result);
  llvm::DataExtractor in(bytes, /*IsLittleEndian=*/true, /*AddressSize=*/8);
  llvm::DataExtractor::Cursor cursor(0);
  bool isValid = depth < kMaxDepth;
  while (isValid && cursor && !in.eof(cursor)) {
    uint64_t start = cursor.tell();
    uint64_t tag = in.getULEB128(cursor);
    uint64_t wireType = tag & 7;
    StringRef payload;
    if (wireType == Varint)
      in.getULEB128(cursor);
    else if (wireType == Fixed32 || wireType == Fixed64)
      in.skip(cursor, wireType == Fixed32 ? 4 : 8);
    else
      payload = in.getBytes(cursor, in.getULEB128(cursor));
    isValid = llvm::is_contained({Varint, Fixed64, Delimited, Fixed32},
                                 static_cast<WireType>(wireType));

    std::optional<Part> child = getChild(part, tag >> 3);
    if (wireType != Delimited || !child) {
      out << bytes.slice(start, cursor.tell());
    } else if (auto cut = cutRawData(file, payload, *child, depth + 1)) {
      llvm::encodeULEB128(tag, out);
      llvm::encodeULEB128(cut->size(), out);
      out << *cut;
    } else {
      isValid = false;
    }
  }
  if (llvm::errorToBool(cursor.takeError()) || !isValid)
    return std::nullopt;
  return result;
}

ModelFile::ModelFile(std::unique_ptr<llvm::MemoryBuffer> buffer,
                     const ImportOptions &options, MLIRContext *context)
    : buffer(std::move(buffer)), options(options), context(context),
      model(std::make_unique<proto::ModelProto>()) {}

ModelFile::~ModelFile() = default;

Error ModelFile::parse() {
  StringRef file = buffer->getBuffer();
  if (file.empty())
    return createStringError("the file is empty");
  std::optional<std::string> structure = cutRawData(file, file, Part::Model);
  if (!structure || !model->ParseFromString(*structure) || !model->has_graph())
    return createStringError("the file is damaged or is not an ONNX model");
  return Error::success();
}

Expected<OnnxTensor> ModelFile::parseTensor() {
  StringRef file = buffer->getBuffer();
  std::optional<std::string> structure = cutRawData(file, file, Part::Tensor);
  TensorProto tensor;
  if (!structure || !tensor.ParseFromString(*structure) || !tensor.data_type())
    return createStringError("the file is damaged or is not an ONNX tensor");
  Expected<ElementsAttr> value = read(tensor);
  if (!value)
    return value.takeError();
  return OnnxTensor{
      tensor.name(), *value,
      llvm::cantFail(getElementType(tensor.data_type(), context))};
}

//===----------------------------------------------------------------------===//
// External data
//===----------------------------------------------------------------------===//

/// Whether `file`, a real path, belongs to the model in `folder`, also real.
static bool belongsToModel(StringRef file, StringRef folder) {
  namespace path = llvm::sys::path;
  auto isWithin = [&](StringRef parent) {
    return file.starts_with(parent.rtrim('/').str() + "/");
  };
  // A Hugging Face cache links REPO/snapshots/.../FILE to REPO/blobs/HASH.
  for (StringRef up = folder; path::has_parent_path(up);
       up = path::parent_path(up))
    if (path::filename(up) == "snapshots" &&
        isWithin(path::parent_path(up).str() + "/blobs"))
      return true;
  return isWithin(folder);
}

Expected<std::string> ModelFile::findExternalFile(StringRef location) {
  namespace fs = llvm::sys::fs;
  namespace path = llvm::sys::path;
  auto refuse = [&](const Twine &reason) {
    return createStringError("external file '" + location + "' " + reason);
  };
  if (options.folder.empty())
    return refuse("cannot be found, as the model was not read from a folder");

  SmallString<256> relative(location), realFolder, realFile;
  path::remove_dots(relative, /*remove_dot_dot=*/true);
  if (path::is_absolute(relative) || relative.starts_with("../"))
    return refuse("lies outside the model's folder");
  std::error_code error = fs::real_path(options.folder, realFolder);
  if (!error)
    error = fs::real_path(realFolder + "/" + relative, realFile);
  if (error)
    return refuse("cannot be read: " + error.message());
  if (!belongsToModel(realFile, realFolder))
    return refuse("lies outside the model's folder");
  if (!fs::is_regular_file(realFile))
    return refuse("is not a regular file");
  return std::string(realFile);
}

Expected<ModelFile::Bytes>
ModelFile::findExternalData(const TensorProto &tensor,
                            uint64_t expectedLength) {
  StringRef location;
  Extent extent{0, expectedLength};
  for (const auto &entry : tensor.external_data()) {
    StringRef key = entry.key(), value = entry.value();
    if (key == "location")
      location = value;
    else if ((key == "offset" && value.getAsInteger(10, extent.offset)) ||
             (key == "length" && value.getAsInteger(10, extent.length)))
      return createStringError("its external " + key + " is not a number");
  }
  Expected<std::string> path = findExternalFile(location);
  if (!path)
    return path.takeError();
  auto part = options.readFile(*path, extent.offset, extent.length);
  if (!part)
    return createStringError(
        "external file '" + location +
        "' cannot be read: " + llvm::toString(part.takeError()));
  StringRef data = (*part)->getBuffer();
  if (data.size() != extent.length)
    return createStringError("external file '" + location + "' is too short");
  return Bytes{data, std::move(*part)};
}

//===----------------------------------------------------------------------===//
// Tensors
//===----------------------------------------------------------------------===//

Expected<ModelFile::Bytes> ModelFile::findRawData(const TensorProto &tensor) {
  Extent extent;
  if (tensor.raw_data().size() != sizeof extent)
    return createStringError("its data is damaged");
  std::memcpy(&extent, tensor.raw_data().data(), sizeof extent);
  return Bytes{buffer->getBuffer().substr(extent.offset, extent.length),
               buffer};
}

/// A constant from a list whose entries may be wider than its elements.
template <typename Range>
static Expected<ElementsAttr> fromList(RankedTensorType type,
                                       const Range &values) {
  if (std::ssize(values) != type.getNumElements())
    return createStringError("it holds " + Twine(values.size()) +
                             " values, but its shape needs " +
                             Twine(type.getNumElements()));
  int64_t width = getByteWidth(type);
  bool isBool = type.getElementType().isInteger(1);
  return getConstantAttr(type, [&](MutableArrayRef<char> bytes) {
    char *next = bytes.data();
    for (auto value : values) {
      if (isBool)
        value = value != 0;
      std::memcpy(next, &value, width);
      next += width;
    }
  });
}

static Expected<ElementsAttr> readList(const TensorProto &tensor,
                                       RankedTensorType type) {
  switch (tensor.data_type()) {
  case TensorProto::FLOAT:
    return fromList(type, tensor.float_data());
  case TensorProto::DOUBLE:
    return fromList(type, tensor.double_data());
  case TensorProto::INT64:
    return fromList(type, tensor.int64_data());
  case TensorProto::UINT32:
  case TensorProto::UINT64:
    return fromList(type, tensor.uint64_data());
  default:
    return fromList(type, tensor.int32_data());
  }
}

Expected<ElementsAttr> ModelFile::read(const TensorProto &tensor) {
  Expected<Type> elementType = getElementType(tensor.data_type(), context);
  if (!elementType)
    return elementType.takeError();
  auto shape = llvm::to_vector(tensor.dims());
  if (Error error = checkShape(shape))
    return error;
  auto type =
      RankedTensorType::get(shape, composite::getContainer(*elementType));
  if (composite::isNarrow(*elementType) &&
      elementType->getIntOrFloatBitWidth() < 8)
    return readFields(tensor, type, *elementType);
  return read(tensor, type);
}

Expected<ElementsAttr> ModelFile::readFields(const TensorProto &tensor,
                                             RankedTensorType type,
                                             Type narrow) {
  int64_t bits = narrow.getIntOrFloatBitWidth();
  // In a list, a 6-bit float has an entry of its own.
  bool isSpread = bits == 6 && !tensor.has_raw_data() &&
                  tensor.data_location() != TensorProto::EXTERNAL;
  if (isSpread &&
      llvm::any_of(tensor.int32_data(), std::not_fn(llvm::isUInt<6>)))
    return createStringError("it holds a value of more than 6 bits");
  bits = isSpread ? 8 : bits;
  Expected<ElementsAttr> packed =
      read(tensor,
           type.clone(llvm::divideCeilSigned(type.getNumElements() * bits, 8)));
  if (!packed)
    return packed;
  int sign = narrow.isSignlessInteger() ? 1 << (bits - 1) : 0;
  return unpackFields(type, getConstantData(*packed), bits, sign, sign);
}

Expected<ElementsAttr> ModelFile::read(const TensorProto &tensor,
                                       RankedTensorType type) {
  bool isExternal = tensor.data_location() == TensorProto::EXTERNAL;
  if (!isExternal && !tensor.has_raw_data())
    return readList(tensor, type);

  uint64_t length = type.getNumElements() * getByteWidth(type);
  Expected<Bytes> bytes =
      isExternal ? findExternalData(tensor, length) : findRawData(tensor);
  if (!bytes)
    return bytes.takeError();
  if (bytes->data.size() != length)
    return createStringError("it holds " + Twine(bytes->data.size()) +
                             " bytes, but its shape needs " + Twine(length));
  if (type.getElementType().isInteger(1))
    return fromList(type, bytes->data);
  auto release = [owner = bytes->owner](void *, size_t, size_t) {};
  return getConstantAttr(
      type, AsmResourceBlob(ArrayRef(bytes->data.begin(), bytes->data.end()),
                            /*dataAlignment=*/1, std::move(release),
                            /*dataIsMutable=*/false));
}

} // namespace kiln::onnx

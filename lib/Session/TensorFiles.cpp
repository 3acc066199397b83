// Reads NumPy's and ONNX's files of tensors, and writes .npz.

#include "kiln/Session/TensorFiles.h"

#include "Zip.h"

#include "kiln/Compiler/Snapshot.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Import/Onnx.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/DataExtractor.h"
#include "llvm/Support/EndianStream.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Regex.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace kiln::tools {
using namespace llvm;

static_assert(endianness::native == endianness::little);

namespace {

constexpr StringLiteral npyMagic = "\x93NUMPY";
constexpr size_t headerAlignment = 64;

/// NumPy saves the types of ml_dtypes as opaque bytes, except for "f1", which
/// it cannot load again.
constexpr StringLiteral opaqueByte = "V1";
constexpr std::pair<kiln_dtype, StringLiteral> numpyTypes[] = {
    {KILN_F64, "f8"},  {KILN_F32, "f4"},      {KILN_F16, "f2"},
    {KILN_BF16, "V2"}, {KILN_BOOL, "b1"},     {KILN_I8, "i1"},
    {KILN_I16, "i2"},  {KILN_I32, "i4"},      {KILN_I64, "i8"},
    {KILN_U8, "u1"},   {KILN_U16, "u2"},      {KILN_U32, "u4"},
    {KILN_U64, "u8"},  {KILN_U8, opaqueByte}, {KILN_F8E5M2, "f1"},
};

StringRef numpyType(kiln_dtype dtype) {
  if (dtype > KILN_U64)
    return opaqueByte;
  return find_if(numpyTypes, [&](auto type) { return type.first == dtype; })
      ->second;
}

struct NpyHeader {
  kiln_dtype dtype = KILN_F32;
  bool bigEndian = false;
  bool columnMajor = false;
  bool isOpaque = false;
  SmallVector<int64_t> dims;
};

/// Parses the likes of {'descr': '<f4', 'fortran_order': False, 'shape': (3,)}.
Expected<NpyHeader> parseHeader(StringRef text) {
  SmallVector<StringRef, 3> type, order, shape;
  if (!Regex("'fortran_order': *(True|False)").match(text, &order) ||
      !Regex("'shape': *\\(([^)]*)\\)").match(text, &shape))
    return createStringError("the array's header is damaged");
  if (!Regex("'descr': *'([<>|=])([^']*)'").match(text, &type))
    return createStringError("the array's elements are not plain numbers");

  const auto *known =
      find_if(numpyTypes, [&](auto entry) { return entry.second == type[2]; });
  if (known == std::end(numpyTypes))
    return createStringError("NumPy type '" + type[2] + "' is not supported");
  NpyHeader header{known->first,
                   type[1] == ">",
                   order[1] == "True",
                   type[2] == opaqueByte,
                   {}};
  for (StringRef dim : split(shape[1], ','))
    if (!dim.trim().empty() &&
        !to_integer(dim.trim(), header.dims.emplace_back(), 10))
      return createStringError("the array's shape is damaged");
  return header;
}

void copyFromColumnMajor(StringRef source, Tensor &tensor) {
  size_t width = kiln_dtype_size(tensor.dtype);
  for (size_t from = 0; from < tensor.size(); ++from) {
    size_t to = 0;
    size_t rest = from;
    for (int64_t dim : tensor.dims) {
      to = to * dim + rest % dim;
      rest /= dim;
    }
    std::memcpy(tensor.data() + to * width, source.data() + from * width,
                width);
  }
}

Expected<Tensor> parseNpy(StringRef name, StringRef file) {
  if (!file.consume_front(npyMagic))
    return createStringError("not a NumPy .npy or .npz file");
  DataExtractor reader(file, /*IsLittleEndian=*/true, /*AddressSize=*/0);
  DataExtractor::Cursor cursor(0);
  uint8_t majorVersion = reader.getU8(cursor);
  reader.skip(cursor, 1);
  StringRef text = reader.getBytes(
      cursor, reader.getUnsigned(cursor, majorVersion == 1 ? 2 : 4));
  if (errorToBool(cursor.takeError()))
    return createStringError("the array's header is cut short");
  Expected<NpyHeader> header = parseHeader(text);
  if (!header)
    return header.takeError();

  StringRef values = file.drop_front(cursor.tell());
  if (countBytes(header->dtype, header->dims) != int64_t(values.size()))
    return createStringError("the array's data does not match its shape; the "
                             "file is cut short or damaged");
  Expected<Tensor> tensor = Tensor::allocate(name, header->dtype, header->dims);
  if (!tensor)
    return tensor;
  tensor->isOpaque = header->isOpaque;
  if (header->columnMajor)
    copyFromColumnMajor(values, *tensor);
  else
    copy(values, tensor->data());
  if (header->bigEndian) {
    size_t width = kiln_dtype_size(tensor->dtype);
    for (size_t at = 0; at < tensor->bytes(); at += width)
      std::reverse(tensor->data() + at, tensor->data() + at + width);
  }
  return tensor;
}

std::string serializeNpy(const Tensor &tensor) {
  std::string header = formatv("{{'descr': '<{0}', 'fortran_order': False, "
                               "'shape': (",
                               numpyType(tensor.dtype));
  for (int64_t dim : tensor.dims)
    header += itostr(dim) + ",";
  header += ")}";
  // The magic, the version and the length precede the header.
  size_t used = npyMagic.size() + 4 + header.size() + 1;
  header += std::string(alignTo(used, headerAlignment) - used, ' ') + "\n";

  std::string file;
  raw_string_ostream os(file);
  os << npyMagic << '\1' << '\0';
  support::endian::write<uint16_t>(os, header.size(), endianness::little);
  os << header << StringRef(tensor.data(), tensor.bytes());
  return file;
}

constexpr std::pair<StringLiteral, StringLiteral> escapes[] = {
    {"/", "%2F"}, {"\\", "%5C"}, {"%", "%25"}};

/// Applies `escapes` in one direction or the other.
std::string translate(StringRef text, bool isEscaping) {
  std::string result;
  while (!text.empty()) {
    const auto *match = find_if(escapes, [&](const auto &escape) {
      return text.consume_front(isEscaping ? escape.first : escape.second);
    });
    if (match != std::end(escapes)) {
      result += isEscaping ? match->second : match->first;
      continue;
    }
    result += text.front();
    text = text.drop_front();
  }
  return result;
}

std::string getNameOfKey(StringRef key) {
  std::string name = translate(key, /*isEscaping=*/false);
  return getNpzKey(name) == key ? name : key.str();
}

Expected<std::vector<Tensor>> parseNumpyFile(StringRef file) {
  std::vector<Tensor> tensors;
  auto add = [&](StringRef name, StringRef contents) -> Error {
    name.consume_back(".npy");
    Expected<Tensor> tensor = parseNpy(getNameOfKey(name), contents);
    if (!tensor)
      return tensor.takeError();
    tensors.push_back(std::move(*tensor));
    return Error::success();
  };
  if (Error error = file.starts_with("PK") ? readZip(file, add) : add("", file))
    return std::move(error);
  return tensors;
}

Expected<std::vector<Tensor>>
parseOnnxFile(std::unique_ptr<MemoryBuffer> file) {
  MLIRContext context(MLIRContext::Threading::DISABLED);
  auto found = readOnnxTensor(std::move(file), &context);
  if (!found)
    return found.takeError();
  ConstantData data = getConstantData(found->value);
  Expected<Tensor> tensor = Tensor::allocate(
      found->name, *getDtype(found->elementType), data.type.getShape());
  if (!tensor)
    return tensor.takeError();
  // A splat holds just one element.
  for (size_t at = 0; at < tensor->bytes(); at += data.bytes.size())
    copy(data.bytes, tensor->data() + at);
  std::vector<Tensor> tensors;
  tensors.push_back(std::move(*tensor));
  return tensors;
}

} // namespace

Expected<std::vector<Tensor>>
parseTensorFile(std::unique_ptr<MemoryBuffer> file) {
  if (file->getBuffer().empty())
    return createStringError("the file is empty");
  StringRef name = file->getBufferIdentifier(), bytes = file->getBuffer();
  bool isNumpy = bytes.starts_with("PK") || bytes.starts_with(npyMagic);
  if (name.ends_with_insensitive(".pb") ||
      (!isNumpy && !sys::path::has_extension(name)))
    return parseOnnxFile(std::move(file));
  return parseNumpyFile(bytes);
}

Expected<std::vector<Tensor>> readTensorFile(StringRef path) {
  Expected<Snapshot::Buffer> file = readFile(path);
  if (!file)
    return file.takeError();
  return parseTensorFile(std::move(*file));
}

std::string getNpzKey(StringRef name) {
  // A name that looks escaped is escaped too, so that no two share a key.
  static const Regex isUnsafe(R"(^[/\]|(^|[/\])\.\.[/\]|%(2F|5C|25))");
  return isUnsafe.match(name) ? translate(name, /*isEscaping=*/true)
                              : name.str();
}

Error writeNpz(raw_ostream &os, ArrayRef<Tensor> tensors) {
  return writeZip(os, tensors.size(), [&](size_t index) {
    const Tensor &tensor = tensors[index];
    return ZipMember{getNpzKey(tensor.name) + ".npy", serializeNpy(tensor)};
  });
}

} // namespace kiln::tools

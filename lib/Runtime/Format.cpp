// Encodes, decodes and validates `.kiln` files.

#include "kiln/Runtime/Format.h"

#include "kiln/Runtime/Checksum.h"
#include "kiln/Runtime/Support.h"

#include <algorithm>
#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstring>
#include <type_traits>
#include <utility>

using namespace kiln::runtime;

static_assert(std::endian::native == std::endian::little);

/// The first byte and the line ending show a file that was handled as text.
static constexpr std::array<char, 8> fileMagic = {'\x89', 'K',  'I',  'L',
                                                  'N',    '\r', '\n', '\x1a'};

namespace {

/// Followed by the metadata, the code, checkpoints, zeros and the weights.
struct Header {
  std::array<char, 8> magic = fileMagic;
  uint64_t version = formatVersion;
  /// Of all that follows this field, up to the weights.
  uint64_t checksum = 0;
  uint64_t metadataBytes = 0;
  uint64_t codeBytes = 0;
  uint64_t weightOffset = 0;
  uint64_t weightBytes = 0;
};

//===----------------------------------------------------------------------===//
// Metadata
//===----------------------------------------------------------------------===//

/// Hands the fields of a record to `visit` in file order. Reading and writing
/// both go through here, so they cannot disagree.
template <typename Record, typename Visitor>
void visitFields(Record &r, Visitor &visit) {
  using T = std::remove_const_t<Record>;
  if constexpr (std::same_as<T, Instruction>)
    visit(r.opcode, r.a, r.b, r.c, r.d);
  else if constexpr (std::same_as<T, Dimension>)
    visit(r.size, r.name, r.value);
  else if constexpr (std::same_as<T, Tensor>)
    visit(r.name, r.dtype, r.dims, r.address, r.dataDependent);
  else if constexpr (std::same_as<T, Check>)
    visit(r.text, r.values);
  else if constexpr (std::same_as<T, Launch>)
    visit(r.kernel, r.tasks, r.scratchBytes, r.buffers, r.sizes, r.work,
          r.nodes, r.schedule);
  else if constexpr (std::same_as<T, Weight>)
    visit(r.offset, r.bytes, r.address);
  else if constexpr (std::same_as<T, StateUse>)
    visit(r.state, r.address, r.rows);
  else if constexpr (std::same_as<T, Entry>)
    visit(r.name, r.inputs, r.outputs, r.registers, r.weights, r.states,
          r.checks, r.launches, r.slotCount, r.arenaBytes, r.arenaAddress,
          r.prepare, r.run);
  else if constexpr (std::same_as<T, SizeProduct>)
    visit(r.factor, r.sizes);
  else if constexpr (std::same_as<T, TensorMapRecipe>)
    visit(r.buffer, r.dtype, r.offset, r.dims, r.strides, r.box, r.steps,
          r.swizzleBytes);
  else if constexpr (std::same_as<T, KernelInfo>)
    visit(r.name, r.threads, r.sharedBytes, r.bufferBytes, r.tensorMaps);
  else if constexpr (std::same_as<T, Code>)
    visit(r.kind, r.arch, r.processor, r.features, r.offset, r.bytes);
  else if constexpr (std::same_as<T, Variant>)
    visit(r.target, r.code, r.kernels, r.entries);
  else if constexpr (std::same_as<T, State>)
    visit(r.name, r.bytes, r.hasRows);
  else if constexpr (std::same_as<T, Property>)
    visit(r.name, r.value);
  else
    visit(r.compilerVersion, r.states, r.variants, r.properties,
          r.weightChecksum);
}

/// The same for the fields that version 5 put at the end of a record.
template <typename Record, typename Visitor>
void visitNewFields(Record &r, Visitor &visit) {
  using T = std::remove_const_t<Record>;
  if constexpr (std::same_as<T, Entry>)
    visit(r.isRandom, r.drawAddress);
  else if constexpr (std::same_as<T, State>)
    visit(r.initial, r.saved);
  else if constexpr (std::same_as<T, Metadata>)
    visit(r.seed);
}

template <typename T>
concept Number = std::integral<T> || std::is_enum_v<T>;

template <typename T>
concept Container = requires(T sequence) { sequence.resize(0); };

struct Encoder {
  template <typename... Fields>
  void operator()(const Fields &...fields) {
    (write(fields), ...);
  }

  template <typename T>
  void write(const T &field) {
    if constexpr (Number<T>) {
      auto value = static_cast<uint64_t>(field);
      for (; value >= 0x80; value >>= 7)
        bytes += static_cast<char>(value | 0x80);
      bytes += static_cast<char>(value);
    } else if constexpr (std::same_as<T, std::string>) {
      write(field.size());
      bytes += field;
    } else if constexpr (Container<T>) {
      write(field.size());
      for (const auto &element : field)
        write(element);
    } else {
      visitFields(field, *this);
      visitNewFields(field, *this);
    }
  }

  std::string bytes;
};

struct Decoder {
  template <typename... Fields>
  void operator()(Fields &...fields) {
    (read(fields), ...);
  }

  uint64_t readNumber() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64 && !rest.empty(); shift += 7) {
      auto byte = static_cast<uint8_t>(rest.front());
      rest.remove_prefix(1);
      value |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80)
        return value;
    }
    valid = false;
    return 0;
  }

  /// Each element takes at least a byte, which bounds what a file can ask for.
  size_t readCount() {
    uint64_t count = readNumber();
    valid &= count <= rest.size();
    return valid ? count : 0;
  }

  template <typename T>
  void read(T &field) {
    if constexpr (Number<T>) {
      uint64_t value = readNumber();
      field = static_cast<T>(value);
      valid &= static_cast<uint64_t>(field) == value;
    } else if constexpr (std::same_as<T, std::string>) {
      field = rest.substr(0, readCount());
      rest.remove_prefix(field.size());
    } else if constexpr (Container<T>) {
      field.resize(readCount());
      for (auto &element : field)
        read(element);
    } else {
      visitFields(field, *this);
      if (version >= 5)
        visitNewFields(field, *this);
    }
  }

  /// Version 4 has fields for one shared object and for PTX. Where there is
  /// PTX, the shared object is the emulator's.
  void read(Variant &variant) {
    if (version >= 5)
      return visitFields(variant, *this);
    Code host, ptx{std::string(ptxCodeKind), "nvptx64"};
    uint32_t computeCapability = 0;
    (*this)(variant.target, host.arch, host.processor, host.features,
            host.offset, host.bytes, variant.kernels, variant.entries,
            computeCapability, ptx.offset, ptx.bytes);
    host.kind = computeCapability ? emulatorCodeKind : cpuCodeKind;
    ptx.processor = variant.target;
    if (computeCapability)
      variant.code.push_back(std::move(ptx));
    variant.code.push_back(std::move(host));
  }

  std::string_view rest;
  uint64_t version;
  bool valid = true;
};

//===----------------------------------------------------------------------===//
// Validation
//===----------------------------------------------------------------------===//

bool isInside(uint64_t offset, uint64_t bytes, uint64_t limit) {
  return offset <= limit && bytes <= limit - offset;
}

/// Checks a row of the kernel table against the arguments of one launch.
struct KernelValidator {
  template <typename T>
  bool isValid(const std::vector<T> &list) const {
    return std::ranges::all_of(list, [&](const T &x) { return isValid(x); });
  }

  bool isValid(uint32_t size) const { return size < launch.sizes.size(); }

  bool isValid(const SizeProduct &product) const {
    return product.factor >= 0 && isValid(product.sizes);
  }

  bool isValid(const TensorMapRecipe &map) const {
    size_t rank = map.dims.size();
    return map.buffer < launch.buffers.size() && map.dtype <= KILN_U64 &&
           rank <= maxTensorMapRank && map.strides.size() + 1 == rank &&
           map.box.size() == rank &&
           (map.steps.empty() || map.steps.size() == rank) &&
           isValid(map.offset) && isValid(map.dims) && isValid(map.strides);
  }

  bool isValid(const KernelInfo &kernel) const {
    return (kernel.bufferBytes.empty() ||
            kernel.bufferBytes.size() == launch.buffers.size()) &&
           isValid(kernel.bufferBytes) && isValid(kernel.tensorMaps);
  }

  const Launch &launch;
};

/// Checks every index in an entry point, so that the interpreter need not.
struct EntryValidator {
  bool isValid(Register reg) const { return reg < entry.registers.size(); }

  template <typename T>
  bool isValid(const std::vector<T> &list) const {
    return std::ranges::all_of(list, [&](const T &x) { return isValid(x); });
  }

  bool isValid(const Dimension &dim) const {
    return dim.size >= KILN_DYNAMIC && isValid(dim.value);
  }

  bool isValid(const Tensor &tensor) const {
    return tensor.dtype <= KILN_U2 && isValid(tensor.dims) &&
           isValid(tensor.address);
  }

  bool isValid(const Weight &weight) const {
    return weight.offset % bufferAlignment == 0 && isValid(weight.address) &&
           isInside(weight.offset, weight.bytes, artifact.weights.size());
  }

  bool isValid(const StateUse &use) const {
    return use.state < artifact.metadata.states.size() &&
           isValid(use.address) && isValid(use.rows);
  }

  bool isValid(const Check &check) const {
    return check.text.size() == check.values.size() + 1 &&
           isValid(check.values);
  }

  bool isValid(const Launch &launch) const {
    return launch.kernel < variant.kernels.size() && isValid(launch.tasks) &&
           isValid(launch.scratchBytes) && isValid(launch.buffers) &&
           isValid(launch.sizes) && isValid(launch.work) &&
           KernelValidator{launch}.isValid(variant.kernels[launch.kernel]);
  }

  bool isValid(const Instruction &instruction, size_t sectionSize,
               bool mayTouchData) const {
    auto [opcode, a, b, c, d] = instruction;
    switch (opcode) {
    case Opcode::Move:
      return isValid(a) && isValid(b);
    case Opcode::Select:
      return isValid(a) && isValid(b) && isValid(c) && isValid(d);
    case Opcode::Narrow:
      return isValid(a) && isValid(b) && c >= 1 && c <= 64;
    case Opcode::Jump:
      return a <= sectionSize;
    case Opcode::JumpIfZero:
      return a <= sectionSize && isValid(b);
    case Opcode::Assert:
      return isValid(a) && b < entry.checks.size();
    case Opcode::Load:
      return mayTouchData && isValid(a) && isValid(b) && isValid(c) &&
             d >= KILN_BOOL && d <= KILN_U64;
    case Opcode::Copy:
      return mayTouchData && isValid(a) && isValid(b) && isValid(c);
    case Opcode::Reserve:
    case Opcode::Extend:
      return mayTouchData && isValid(a) && b < entry.slotCount && isValid(c);
    case Opcode::Launch:
      return mayTouchData && a < entry.launches.size();
    default:
      return opcode <= Opcode::LessUnsigned && isValid(a) && isValid(b) &&
             isValid(c);
    }
  }

  bool isValidSection(const std::vector<Instruction> &section,
                      bool mayTouchData) const {
    return std::ranges::all_of(section, [&](const Instruction &instruction) {
      return isValid(instruction, section.size(), mayTouchData);
    });
  }

  bool isValid() const {
    return isValid(entry.inputs) && isValid(entry.outputs) &&
           isValid(entry.weights) && isValid(entry.states) &&
           isValid(entry.checks) && isValid(entry.launches) &&
           isValid(entry.arenaBytes) && isValid(entry.arenaAddress) &&
           isValid(entry.drawAddress) && entry.slotCount <= entry.run.size() &&
           isValidSection(entry.prepare, /*mayTouchData=*/false) &&
           isValidSection(entry.run, /*mayTouchData=*/true);
  }

  const Artifact &artifact;
  const Variant &variant;
  const Entry &entry;
};

} // namespace

template <typename... Parts>
static kiln_status failDamaged(const Parts &...parts) {
  return fail(KILN_BAD_ARTIFACT, "the file is damaged: ", parts...);
}

static kiln_status validate(const Artifact &artifact) {
  if (artifact.metadata.variants.empty())
    return failDamaged("it holds no code");
  for (const State &state : artifact.metadata.states)
    for (size_t bytes : {state.initial.size(), state.saved.size()})
      if (bytes != 0 && (state.hasRows || bytes != state.bytes))
        return failDamaged("the value of state '", state.name, "' is invalid");
  for (const Variant &variant : artifact.metadata.variants) {
    if (variant.code.empty())
      return failDamaged("it holds no code for ", variant.target);
    for (const Code &code : variant.code)
      if (!isInside(code.offset, code.bytes, artifact.code.size()))
        return failDamaged("the code for ", variant.target,
                           " is out of bounds");
    for (const Entry &entry : variant.entries)
      if (!EntryValidator{artifact, variant, entry}.isValid())
        return failDamaged("entry point '", entry.name, "' is invalid");
  }
  return KILN_OK;
}

//===----------------------------------------------------------------------===//
// The file
//===----------------------------------------------------------------------===//

static uint64_t computeChecksum(std::span<const char> prefix) {
  Checksum checksum;
  checksum.add(prefix.subspan(offsetof(Header, metadataBytes)));
  return checksum.get();
}

const char *kiln::runtime::describeForeignFile(std::string_view file) {
  auto hasNearStart = [&](std::string_view text) {
    return file.substr(0, fileStartBytes).find(text) != std::string_view::npos;
  };
  if (file.starts_with("version https://git-lfs"))
    return "the file is a Git LFS pointer, not a model; fetch the model with "
           "`git lfs pull`";
  // A zip archive with a pickle, or else a pickle of PyTorch's magic number.
  if ((file.starts_with("PK\3\4") && hasNearStart("/data")) ||
      (file.starts_with("\x80") && hasNearStart("\x8a\x0a\x6c\xfc\x9c\x46")))
    return "the file is a PyTorch checkpoint; load it with PyTorch and pass "
           "the module to kiln.compile, or export it to ONNX";
  if (file.size() > 10 &&
      file.substr(4, 6) == std::string_view("\0\0\0\0{\"", 6))
    return "the file is a safetensors checkpoint, which has weights but no "
           "graph; load it with PyTorch and pass the module to kiln.compile";
  if (file.starts_with("GGUF"))
    return "the file is llama.cpp's GGUF; give the original model to kiln.llm";
  if (file.starts_with("<!DOCTYPE html") || file.starts_with("<!doctype html"))
    return "the file is a web page, not a model; download the raw file";
  if (file.starts_with("\xff\xfe") || file.starts_with("\xfe\xff"))
    return "the file is UTF-16 text; save it as UTF-8";
  return nullptr;
}

std::string kiln::runtime::encodeArtifactPrefix(const Metadata &metadata,
                                                std::string_view code,
                                                uint64_t weightBytes) {
  Encoder encoder{std::string(sizeof(Header), '\0')};
  encoder(metadata);
  std::string prefix = std::move(encoder.bytes);

  Header header;
  header.metadataBytes = prefix.size() - sizeof(Header);
  header.codeBytes = code.size();
  prefix += code;
  if (const auto &sums = metadata.weightCheckpoints; !sums.empty()) {
    uint64_t count = sums.size();
    prefix.append(reinterpret_cast<const char *>(&count), sizeof(count));
    prefix.append(reinterpret_cast<const char *>(sums.data()),
                  count * sizeof(uint64_t));
  }
  // Padding to a huge page is worth its bytes only in front of a large pool.
  bool large = weightBytes >= 8 * hugePageBytes;
  prefix.resize(
      alignUp(prefix.size(), large ? hugePageBytes : bufferAlignment));
  header.weightOffset = prefix.size();
  header.weightBytes = weightBytes;

  std::memcpy(prefix.data(), &header, sizeof(header));
  header.checksum = computeChecksum(prefix);
  std::memcpy(prefix.data(), &header, sizeof(header));
  return prefix;
}

bool kiln::runtime::startsLikeArtifact(std::string_view start) {
  return start.starts_with({fileMagic.data(), fileMagic.size()});
}

/// `file` may be only the start of one that has `actualBytes`.
static kiln_status readHeader(std::span<const char> file, uint64_t actualBytes,
                              Header &header) {
  if (file.empty())
    return fail(KILN_BAD_ARTIFACT, "the file is empty");
  if (std::memcmp(file.data(), fileMagic.data(),
                  std::min(file.size(), fileMagic.size())) != 0) {
    const char *foreign = describeForeignFile({file.data(), file.size()});
    return fail(KILN_BAD_ARTIFACT, foreign ? foreign : "not a Kiln artifact");
  }
  if (file.size() < sizeof(Header))
    return fail(KILN_BAD_ARTIFACT, "the file is truncated inside its header");
  std::memcpy(&header, file.data(), sizeof(header));

  if (header.version < firstFormatVersion || header.version > formatVersion)
    return fail(KILN_UNSUPPORTED, "the file has format version ",
                header.version, " but this runtime reads versions ",
                firstFormatVersion, " to ", formatVersion, "; ",
                header.version > formatVersion ? "update Kiln or " : "",
                "compile the model again");

  uint64_t fileBytes = 0;
  if (header.weightOffset % bufferAlignment != 0 ||
      !isInside(sizeof(Header), header.metadataBytes, header.weightOffset) ||
      !isInside(sizeof(Header) + header.metadataBytes, header.codeBytes,
                header.weightOffset) ||
      __builtin_add_overflow(header.weightOffset, header.weightBytes,
                             &fileBytes))
    return failDamaged("its header is inconsistent");
  if (actualBytes < fileBytes)
    return fail(KILN_BAD_ARTIFACT, "the file is truncated: it has ",
                actualBytes, " of its ", fileBytes, " bytes");
  if (actualBytes > fileBytes)
    return failDamaged("it has ", actualBytes, " bytes, not ", fileBytes);
  return KILN_OK;
}

kiln_status kiln::runtime::measurePrefix(std::span<const char> start,
                                         uint64_t fileBytes,
                                         uint64_t &prefixBytes) {
  Header header;
  kiln_status status = readHeader(start, fileBytes, header);
  prefixBytes = header.weightOffset;
  return status;
}

/// `gap` lies between the code and the weights. It starts with the number of
/// checkpoints, so a gap of zeros holds none.
static bool readCheckpoints(std::span<const char> gap, uint64_t weightBytes,
                            std::vector<uint64_t> &sums) {
  uint64_t count = 0;
  if (gap.size() >= sizeof(count))
    std::memcpy(&count, gap.data(), sizeof(count));
  if (count == 0)
    return true;
  if (count != countCheckpoints(weightBytes) ||
      count >= gap.size() / sizeof(uint64_t))
    return false;
  sums.resize(count);
  std::memcpy(sums.data(), &gap[sizeof(count)], count * sizeof(uint64_t));
  return true;
}

kiln_status kiln::runtime::decodeArtifact(std::span<const char> file,
                                          Artifact &artifact) {
  Header header;
  if (kiln_status status = readHeader(file, file.size(), header))
    return status;
  std::span<const char> prefix = file.first(header.weightOffset);
  if (computeChecksum(prefix) != header.checksum)
    return failDamaged("its checksum does not match");

  Decoder decoder{{file.data() + sizeof(Header), header.metadataBytes},
                  header.version};
  decoder(artifact.metadata);
  size_t codeOffset = sizeof(Header) + header.metadataBytes;
  if (!decoder.valid || !decoder.rest.empty() ||
      !readCheckpoints(prefix.subspan(codeOffset + header.codeBytes),
                       header.weightBytes, artifact.metadata.weightCheckpoints))
    return failDamaged("its metadata cannot be read");
  artifact.version = header.version;
  artifact.code = file.subspan(codeOffset, header.codeBytes);
  artifact.weights = file.subspan(header.weightOffset);
  return validate(artifact);
}

// Lays out the weight pool, and writes it after the host programs and the code.

#include "kiln/Compiler/ArtifactWriter.h"
#include "Bytecode.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Runtime/Checksum.h"
#include "kiln/Runtime/Format.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/xxhash.h"

#include <algorithm>
#include <map>

namespace kiln {
namespace {

/// Holds each distinct weight once, in order of first use, which is the order
/// in which a run reads them. It refers to their bytes and copies none.
class WeightPool {
public:
  runtime::Weight add(ElementsAttr value) {
    ConstantData data = getConstantData(value);
    uint64_t bytes = data.type.getNumElements() * getByteWidth(data.type);
    SmallVector<size_t, 1> &candidates =
        byContents[{llvm::xxh3_64bits(llvm::toStringRef(data.bytes)), bytes}];
    for (size_t index : candidates)
      if (items[index].data.bytes == data.bytes)
        return items[index].place;

    runtime::Weight place{llvm::alignTo(size, runtime::bufferAlignment), bytes};
    size = place.offset + bytes;
    candidates.push_back(items.size());
    items.push_back({std::move(data), place});
    return place;
  }

  uint64_t getSize() const { return size; }

  void write(llvm::raw_ostream &os) const {
    uint64_t written = 0;
    for (const auto &[data, place] : items) {
      os.write_zeros(place.offset - written);
      if (data.isSplat)
        writeRepeated(os, llvm::toStringRef(data.bytes), place.bytes);
      else
        os.write(data.bytes.data(), place.bytes);
      written = place.offset + place.bytes;
    }
  }

private:
  struct Item {
    ConstantData data;
    runtime::Weight place;
  };

  static void writeRepeated(llvm::raw_ostream &os, StringRef element,
                            uint64_t bytes) {
    constexpr uint64_t blockBytes = 1 << 16;
    std::string block;
    while (block.size() < std::min(bytes, blockBytes))
      block += element;
    for (uint64_t done = 0; done < bytes; done += block.size())
      os << StringRef(block).take_front(bytes - done);
  }

  std::vector<Item> items;
  /// Indices into `items`, by hash and size.
  std::map<std::pair<uint64_t, uint64_t>, SmallVector<size_t, 1>> byContents;
  uint64_t size = 0;
};

/// Keeps nothing of what is written but its checksum.
class ChecksumStream : public llvm::raw_ostream {
public:
  ChecksumStream() : raw_ostream(/*unbuffered=*/true) {}

  runtime::Checksum checksum;

private:
  void write_impl(const char *bytes, size_t size) override {
    checksum.add({bytes, size});
    position += size;
  }
  uint64_t current_pos() const override { return position; }

  uint64_t position = 0;
};

} // namespace

/// Completes kernels that have only their names so far.
static llvm::Error fillKernelTable(ArrayRef<runtime::KernelInfo> table,
                                   runtime::Variant &variant) {
  for (runtime::KernelInfo &kernel : variant.kernels) {
    const auto *row =
        std::ranges::find(table, kernel.name, &runtime::KernelInfo::name);
    if (row == table.end())
      return llvm::createStringError("kernel '" + kernel.name +
                                     "' has no code for " + variant.target);
    kernel = *row;
  }
  return llvm::Error::success();
}

static llvm::Expected<runtime::Variant>
describe(const CompiledCode &compiled, WeightPool &weights,
         std::vector<runtime::State> &states) {
  runtime::Variant variant;
  variant.target = compiled.target;
  if (compiled.code.blobs.empty())
    return llvm::createStringError("the target '" + compiled.target +
                                   "' gave no code");

  DenseMap<StringAttr, uint32_t> kernels;
  auto getWeight = [&](ElementsAttr value) { return weights.add(value); };
  auto getKernel = [&](StringAttr name) {
    auto [found, isNew] = kernels.try_emplace(name, kernels.size());
    if (isNew)
      variant.kernels.push_back({name.str()});
    return found->second;
  };
  std::string clash;
  auto getState = [&](const runtime::State &state) -> uint32_t {
    auto found = std::ranges::find(states, state.name, &runtime::State::name);
    if (found == states.end())
      found = states.insert(found, state);
    if (found->bytes != state.bytes || found->hasRows != state.hasRows ||
        found->initial != state.initial)
      clash = state.name;
    return found - states.begin();
  };
  ModuleOp planned = compiled.planned;
  for (host::EntryOp op : planned.getOps<host::EntryOp>()) {
    llvm::Expected<runtime::Entry> entry =
        host::translateToBytecode(op, {getKernel, getWeight, getState});
    if (!entry)
      return entry.takeError();
    variant.entries.push_back(std::move(*entry));
  }
  if (!clash.empty())
    return llvm::createStringError("entry points give state '" + clash +
                                   "' different sizes or initial values");
  if (variant.entries.empty())
    return llvm::createStringError("the model has no entry point");
  if (!compiled.code.kernels.empty())
    if (llvm::Error error = fillKernelTable(compiled.code.kernels, variant))
      return error;
  return variant;
}

static llvm::Error addProperties(ModuleOp module, runtime::Metadata &metadata) {
  Attribute given = module->getAttr(kPropertiesAttr);
  if (!given)
    return llvm::Error::success();
  auto properties = dyn_cast<DictionaryAttr>(given);
  if (!properties || !llvm::all_of(properties, [](NamedAttribute property) {
        return isa<StringAttr>(property.getValue());
      }))
    return llvm::createStringError(kPropertiesAttr +
                                   " must be a dictionary of strings");
  for (NamedAttribute property : properties)
    metadata.properties.push_back(
        {property.getName().str(),
         cast<StringAttr>(property.getValue()).str()});
  return llvm::Error::success();
}

llvm::Expected<ArtifactContents>
layOutArtifact(ArrayRef<CompiledCode> variants) {
  runtime::Metadata metadata;
  metadata.compilerVersion = KILN_VERSION;
  if (llvm::Error error = addProperties(variants.front().planned, metadata))
    return error;
  if (auto seed =
          variants.front().planned->getAttrOfType<IntegerAttr>(kSeedAttr))
    metadata.seed = seed.getValue().zextOrTrunc(64).getZExtValue();
  WeightPool weights;
  std::string code;
  for (const CompiledCode &compiled : variants) {
    runtime::Variant &variant = metadata.variants.emplace_back();
    if (llvm::Error error =
            describe(compiled, weights, metadata.states).moveInto(variant))
      return error;
    for (const TargetCode::Blob &blob : compiled.code.blobs) {
      runtime::Code &placed = variant.code.emplace_back(blob.header);
      placed.offset = code.size();
      placed.bytes = blob.bytes.size();
      code += blob.bytes;
    }
  }
  ChecksumStream sum;
  weights.write(sum);
  metadata.weightChecksum = sum.checksum.get();
  metadata.weightCheckpoints = sum.checksum.getCheckpoints();
  std::string prefix =
      runtime::encodeArtifactPrefix(metadata, code, weights.getSize());
  uint64_t bytes = prefix.size() + weights.getSize();
  return ArtifactContents{
      bytes, [prefix = std::move(prefix),
              weights = std::move(weights)](llvm::raw_ostream &os) {
        os << prefix;
        weights.write(os);
      }};
}

} // namespace kiln

// Lays out the weight pool, and writes it after the host programs and the code.

#include "kiln/Compiler/ArtifactWriter.h"
#include "Bytecode.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Runtime/CpuFeatures.h"
#include "kiln/Runtime/Format.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/xxhash.h"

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

} // namespace

static llvm::Error checkFeatures(const CompiledCode &code) {
  std::vector<std::string_view> known =
      runtime::getCheckableFeatures(code.arch);
  for (const std::string &feature : code.features)
    if (!llvm::is_contained(known, feature))
      return llvm::createStringError("the runtime cannot check for the " +
                                     code.arch + " feature '" + feature + "'");
  return llvm::Error::success();
}

llvm::Error writeArtifact(ModuleOp planned, const CompiledCode &code,
                          llvm::raw_ostream &os) {
  if (llvm::Error error = checkFeatures(code))
    return error;
  runtime::Metadata metadata;
  metadata.compilerVersion = KILN_VERSION;
  runtime::Variant &variant = metadata.variants.emplace_back();
  variant.arch = code.arch;
  variant.cpu = code.cpu;
  variant.features = code.features;
  variant.codeBytes = code.sharedObject.size();

  WeightPool weights;
  DenseMap<StringAttr, uint32_t> kernels;
  auto getWeight = [&](ElementsAttr value) { return weights.add(value); };
  auto getKernel = [&](StringAttr name) {
    auto [found, isNew] = kernels.try_emplace(name, kernels.size());
    if (isNew)
      variant.kernels.push_back(name.str());
    return found->second;
  };
  for (host::EntryOp op : planned.getOps<host::EntryOp>()) {
    llvm::Expected<runtime::Entry> entry =
        host::translateToBytecode(op, {getKernel, getWeight});
    if (!entry)
      return entry.takeError();
    variant.entries.push_back(std::move(*entry));
  }
  if (variant.entries.empty())
    return llvm::createStringError("the model has no entry point");

  os << runtime::encodeArtifactPrefix(metadata, code.sharedObject,
                                      weights.getSize());
  weights.write(os);
  return llvm::Error::success();
}

} // namespace kiln

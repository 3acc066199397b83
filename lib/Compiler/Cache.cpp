// Keys, checks and evicts cached artifacts.
//
// An entry is the artifact followed by a digest of its key and bytes. Entries
// are only ever renamed into place and unlinked, so processes need no lock: a
// reader keeps the file that it opened, and two writers store the same thing.

#include "Cache.h"
#include "kiln/Compiler/Files.h"
#include "kiln/Runtime/Parallel.h"
#include "kiln/Runtime/Support.h"

#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "mlir/IR/Threading.h"
#include "mlir/IR/Verifier.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/xxhash.h"
#include "llvm/TargetParser/Host.h"

#include <array>
#include <chrono>
#include <cstdlib>
#include <tuple>

#include <fcntl.h>
#include <link.h>
#include <sys/stat.h>

namespace kiln {
using namespace mlir;
using namespace std::chrono_literals;
namespace fs = llvm::sys::fs;

constexpr uint64_t kDefaultCapacity = uint64_t{4} << 30;
/// Each store looks at every entry, so small ones must not pile up.
constexpr size_t kMaxEntries = 1000;
constexpr llvm::StringLiteral kExtension = ".artifact";
constexpr size_t kDigestLength = 32;

//===----------------------------------------------------------------------===//
// Keys
//===----------------------------------------------------------------------===//

static std::string hash(StringRef bytes) {
  auto [low, high] = llvm::xxh3_128bits(llvm::arrayRefFromStringRef(bytes));
  return llvm::formatv("{0:x-16}{1:x-16}", high, low);
}

namespace {
/// Hashes a stream of any length, however it is cut into writes.
class Digest : public raw_ostream {
public:
  Digest() : raw_ostream(/*unbuffered=*/true) {}

  std::string get() const { return hash(chain + partial); }

private:
  static constexpr size_t kBlockBytes = 64 << 10;

  void write_impl(const char *data, size_t size) override {
    position += size;
    for (StringRef rest(data, size); !rest.empty();) {
      StringRef part = rest.take_front(kBlockBytes - partial.size());
      rest = rest.drop_front(part.size());
      if (part.size() < kBlockBytes)
        part = partial += part;
      if (part.size() < kBlockBytes)
        return;
      chain = hash(chain + hash(part));
      partial.clear();
    }
  }
  uint64_t current_pos() const override { return position; }

  /// The hash of the whole blocks so far, and the bytes after them.
  std::string chain, partial;
  uint64_t position = 0;
};
} // namespace

static StringRef findBuildId(const char *notes, size_t size) {
  for (const char *end = notes + size; notes < end;) {
    const auto &note = *reinterpret_cast<const ElfW(Nhdr) *>(notes);
    const char *value = notes + sizeof(note) + llvm::alignTo(note.n_namesz, 4);
    if (note.n_type == NT_GNU_BUILD_ID)
      return {value, note.n_descsz};
    notes = value + llvm::alignTo(note.n_descsz, 4);
  }
  return "";
}

/// The linker's hash of the program or library that holds `function`. It is
/// read from memory, since the file may have been rebuilt while we run.
template <typename Function>
static StringRef getBuildId(Function *function) {
  struct Search {
    uintptr_t address;
    StringRef id;
  } search{reinterpret_cast<uintptr_t>(function), ""};
  auto visit = [](dl_phdr_info *object, size_t, void *data) -> int {
    Search &search = *static_cast<Search *>(data);
    bool isHolder = false;
    StringRef id;
    for (const auto &part : ArrayRef(object->dlpi_phdr, object->dlpi_phnum)) {
      uintptr_t start = object->dlpi_addr + part.p_vaddr;
      isHolder |=
          part.p_type == PT_LOAD && search.address - start < part.p_memsz;
      if (part.p_type == PT_NOTE && part.p_align == 4 && id.empty())
        id = findBuildId(reinterpret_cast<const char *>(start), part.p_memsz);
    }
    if (isHolder)
      search.id = id;
    return isHolder;
  };
  dl_iterate_phdr(visit, &search);
  return search.id;
}

/// Empty if this build cannot be told from others.
static std::string identifyCompiler(const TargetRegistry &targets) {
  SmallVector<StringRef> ids = {getBuildId(&identifyCompiler),
                                getBuildId(&mlir::verify),
                                getBuildId(&llvm::sys::getHostCPUName)};
  for (const TargetFamily &family : targets.getFamilies())
    ids.push_back(getBuildId(family.create));
  return llvm::is_contained(ids, "") ? "" : llvm::join(ids, " ");
}

static void writeWeightHashes(ModuleOp module, raw_ostream &os) {
  llvm::SetVector<DenseResourceElementsAttr> weights;
  module.walk([&](Operation *op) {
    op->getAttrDictionary().walk(
        [&](DenseResourceElementsAttr weight) { weights.insert(weight); });
  });
  std::vector<std::string> hashes(weights.size());
  parallelFor(module.getContext(), 0, weights.size(), [&](size_t i) {
    DenseResourceElementsAttr weight = weights[i];
    hashes[i] = hash(llvm::toStringRef(weight.getData()));
  });
  llvm::interleaveComma(hashes, os);
}

std::optional<CacheEntry> Cache::getEntry(ArrayRef<CacheInput> variants) const {
  if (capacity == 0)
    return std::nullopt;
  Digest key;
  key << compiler;
  for (const auto &[module, target] : variants) {
    key << '\n' << target << '\n';
    // Locations hold the node names. The local scope leaves out the weights.
    module->print(key, OpPrintingFlags()
                           .printGenericOpForm()
                           .enableDebugInfo()
                           .useLocalScope());
    writeWeightHashes(module, key);
  }
  return CacheEntry((folder + "/" + key.get() + kExtension).str(), capacity);
}

/// Reads a number of bytes, such as "0", "1.5G" or "500MB".
static std::optional<uint64_t> parseSize(StringRef text) {
  text.consume_back_insensitive("iB") || text.consume_back_insensitive("B");
  double unit = 1, count = 0;
  for (auto [power, suffix] : llvm::enumerate(std::array{"K", "M", "G", "T"}))
    if (unit == 1 && text.consume_back_insensitive(suffix))
      unit = uint64_t{1024} << (10 * power);
  if (text.trim().getAsDouble(count) || !(count >= 0 && count * unit < 0x1p63))
    return std::nullopt;
  return count * unit;
}

llvm::Expected<Cache> Cache::open(const TargetRegistry &targets) {
  StringRef size = std::getenv("KILN_CACHE_SIZE");
  std::optional<uint64_t> capacity =
      size.empty() ? kDefaultCapacity : parseSize(size);
  if (!capacity)
    return llvm::createStringError(
        "KILN_CACHE_SIZE is '" + size +
        "', but must be a size such as 500M or 4G, or 0 for no cache");
  Cache cache;
  cache.folder = getCacheFolder("artifacts").value_or("");
  cache.compiler = identifyCompiler(targets);
  if (!cache.folder.empty() && !cache.compiler.empty())
    cache.capacity = *capacity;
  return cache;
}

//===----------------------------------------------------------------------===//
// Entries
//===----------------------------------------------------------------------===//

static std::string seal(StringRef path,
                        function_ref<void(raw_ostream &)> write) {
  Digest digest;
  write(digest);
  digest << llvm::sys::path::filename(path);
  return digest.get();
}

bool CacheEntry::copyTo(raw_ostream &os) const {
  uint64_t size = 0;
  if (!fs::is_regular_file(path) || fs::file_size(path, size) ||
      size < kDigestLength)
    return false;
  // What is checked is a copy, so it is also what gets written.
  runtime::OwnedFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  runtime::Memory copy;
  if (copy.reserve(size, "the cache") != KILN_OK ||
      runtime::readInParallel(file.fd, 0, {copy.data(), size}) != 0)
    return false;
  StringRef entry(copy.data(), size), artifact = entry.drop_back(kDigestLength);
  if (!entry.ends_with(
          seal(path, [&](raw_ostream &digest) { digest << artifact; })))
    return false;
  // Access times are often not kept, so a use counts as a modification.
  utimensat(AT_FDCWD, path.c_str(), /*times=*/nullptr, /*flags=*/0);
  os.reserveExtraSpace(artifact.size());
  os << artifact;
  return true;
}

/// Keeps the most recently used entries that fit. Another process may remove
/// any file first, so errors mean nothing here.
static void evict(StringRef folder, uint64_t capacity) {
  std::vector<std::tuple<llvm::sys::TimePoint<>, uint64_t, std::string>>
      entries;
  std::error_code error;
  for (fs::directory_iterator file(folder, error), end; !error && file != end;
       file.increment(error)) {
    StringRef path = file->path();
    llvm::ErrorOr<fs::basic_file_status> status = file->status();
    if (!status || !llvm::sys::path::filename(path).contains(kExtension))
      continue;
    llvm::sys::TimePoint<> used = status->getLastModificationTime();
    if (path.ends_with(kExtension))
      entries.emplace_back(used, status->getSize(), path);
    else if (std::chrono::system_clock::now() - used > 1h)
      std::ignore = fs::remove(path); // Its writer was killed.
  }
  llvm::sort(entries, std::greater());
  uint64_t total = 0;
  for (auto [rank, entry] : llvm::enumerate(entries)) {
    const auto &[used, bytes, path] = entry;
    total += bytes;
    if (total > capacity || rank >= kMaxEntries)
      std::ignore = fs::remove(path);
  }
}

void CacheEntry::store(const ArtifactContents &artifact) const {
  StringRef folder = llvm::sys::path::parent_path(path);
  // Entries are native code, so the folder is for its owner alone.
  if (artifact.bytes + kDigestLength <= capacity &&
      (fs::is_regular_file(path) || !fs::exists(path)) &&
      !fs::create_directories(folder, /*IgnoreExisting=*/true, fs::owner_all))
    llvm::consumeError(writeFileAtomically(path, [&](raw_ostream &os) {
      artifact.write(os);
      os << seal(path, artifact.write);
      return llvm::Error::success();
    }));
  evict(folder, capacity);
}

} // namespace kiln

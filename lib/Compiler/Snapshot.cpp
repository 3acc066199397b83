// Reads files into memory on all cores, and notices one that is being written.

#include "kiln/Compiler/Snapshot.h"
#include "kiln/Runtime/Parallel.h"
#include "kiln/Runtime/Support.h"

#include "llvm/ADT/BitVector.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/Support/FileSystem.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include <fcntl.h>
#include <unistd.h>

namespace kiln {

namespace fs = llvm::sys::fs;

using llvm::createStringError;
using llvm::Error;
using llvm::Expected;
using llvm::StringRef;

/// Models may share an external file, so only the blocks in use are read.
constexpr uint64_t kBlockBytes = 16 << 20;

namespace {
/// Bytes, and what keeps them alive.
class View : public llvm::MemoryBuffer {
public:
  View(StringRef bytes, StringRef name, std::shared_ptr<const void> owner)
      : name(name), owner(std::move(owner)) {
    init(bytes.begin(), bytes.end(), /*RequiresNullTerminator=*/false);
  }

  StringRef getBufferIdentifier() const override { return name; }
  BufferKind getBufferKind() const override { return MemoryBuffer_Malloc; }

private:
  std::string name;
  std::shared_ptr<const void> owner;
};
} // namespace

/// Tells one version of a file from the next.
static auto getVersion(const fs::file_status &status) {
  return std::tuple(status.getUniqueID(), status.getSize(),
                    status.getLastModificationTime());
}

static Error errorOfChange(const llvm::Twine &subject) {
  return createStringError(subject + " changed while it was being read; try "
                                     "again once it has been written");
}

class Snapshot::File {
public:
  explicit File(StringRef path) : path(path) {}

  Expected<StringRef> read(uint64_t offset, uint64_t length) {
    if (isOpen && findMissingBlocks(offset, length).empty())
      return bytes.substr(offset, length);
    runtime::OwnedFd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
    if (file.fd < 0)
      return llvm::errorCodeToError(llvm::errnoAsErrorCode());
    if (Error error = isOpen ? Error::success() : open(file.fd))
      return error;
    for (unsigned block : findMissingBlocks(offset, length))
      if (Error error = readBlock(file.fd, block))
        return error;
    return bytes.substr(offset, length);
  }

  bool hasChanged() const {
    fs::file_status now;
    return !stream &&
           (fs::status(path, now) || getVersion(now) != getVersion(first));
  }

private:
  Error open(int fd) {
    if (std::error_code error = fs::status(fd, first))
      return llvm::errorCodeToError(error);
    if (!fs::is_regular_file(first))
      return readStream(fd);
    // A write sets the file's time as it starts, so one that is under way would
    // go unnoticed. This takes the file's lock, and so waits for its end.
    lseek(fd, 0, SEEK_DATA);
    if (memory.reserve(first.getSize() + 1, "a copy of it") != KILN_OK)
      return createStringError(kiln_last_error());
    bytes = {memory.data(), first.getSize()};
    isRead.resize(llvm::divideCeil(bytes.size(), kBlockBytes));
    isOpen = true;
    return Error::success();
  }

  Error readStream(int fd) {
    auto all = llvm::MemoryBuffer::getOpenFile(fd, path, /*FileSize=*/-1);
    if (!all)
      return llvm::errorCodeToError(all.getError());
    stream = std::move(*all);
    bytes = stream->getBuffer();
    isOpen = true;
    return Error::success();
  }

  std::vector<unsigned> findMissingBlocks(uint64_t offset,
                                          uint64_t length) const {
    std::vector<unsigned> blocks;
    length = bytes.substr(offset, length).size();
    if (stream || length == 0)
      return blocks;
    for (unsigned block : llvm::seq_inclusive(
             offset / kBlockBytes, (offset + length - 1) / kBlockBytes))
      if (!isRead[block])
        blocks.push_back(block);
    return blocks;
  }

  Error readBlock(int fd, unsigned block) {
    uint64_t offset = block * kBlockBytes;
    int error = runtime::readInParallel(
        fd, offset,
        {memory.data() + offset, bytes.substr(offset, kBlockBytes).size()});
    fs::file_status now;
    if (fs::status(fd, now) || getVersion(now) != getVersion(first))
      return errorOfChange("it");
    if (error)
      return llvm::errorCodeToError({error, std::generic_category()});
    isRead.set(block);
    return Error::success();
  }

  std::string path;
  bool isOpen = false;
  fs::file_status first;
  /// In `memory` for a regular file, and in `stream` for a pipe.
  StringRef bytes;
  runtime::Memory memory;
  llvm::BitVector isRead;
  Buffer stream;
};

Expected<Snapshot::Buffer> Snapshot::read(StringRef path, uint64_t offset,
                                          uint64_t length) {
  std::shared_ptr<File> &file = files[path];
  if (!file)
    file = std::make_shared<File>(path);
  Expected<StringRef> bytes = file->read(offset, length);
  if (!bytes)
    return bytes.takeError();
  return std::make_unique<View>(*bytes, path, file);
}

Error Snapshot::checkFilesAgree() {
  if (files.size() <= agreeingFiles)
    return Error::success();
  for (const auto &[path, file] : files)
    if (file->hasChanged())
      return errorOfChange("the model's file '" + path + "'");
  agreeingFiles = files.size();
  return Error::success();
}

const Snapshot::Arrays &
Snapshot::copy(const std::map<std::string, llvm::ArrayRef<char>> &given) {
  std::vector<std::pair<llvm::ArrayRef<char>, Arrays::mapped_type *>> missing;
  for (const auto &[name, bytes] : given)
    if (auto [place, isNew] = arrays.try_emplace(name); isNew)
      missing.emplace_back(bytes, &place->second);
  runtime::forEachInParallel(missing.size(), [&](size_t index) {
    auto [bytes, place] = missing[index];
    auto copy = llvm::WritableMemoryBuffer::getNewUninitMemBuffer(bytes.size());
    if (copy)
      llvm::copy(bytes, copy->getBufferStart());
    *place = std::move(copy);
  });
  return arrays;
}

} // namespace kiln

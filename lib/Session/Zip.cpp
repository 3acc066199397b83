// Has libarchive read a zip archive from memory, and write one to a stream.

#include "Zip.h"

#include "llvm/ADT/Sequence.h"
#include "llvm/Support/JSON.h"

#include <clocale>
#include <memory>

#include <archive.h>
#include <archive_entry.h>

namespace kiln::tools {
using namespace llvm;

namespace {
/// libarchive takes names to be in the encoding of the thread's locale.
class LocaleScope {
public:
  explicit LocaleScope(const char *name)
      : own(newlocale(LC_CTYPE_MASK, name, nullptr)), outer(uselocale(own)) {}
  LocaleScope(const LocaleScope &) = delete;
  ~LocaleScope() {
    uselocale(outer);
    if (own)
      freelocale(own);
  }

private:
  locale_t own, outer;
};

using Archive = std::unique_ptr<archive, int (*)(archive *)>;
} // namespace

/// Grows with what is really there, whatever size the directory claims.
static Expected<std::string> readMember(archive *zip) {
  std::string contents;
  while (true) {
    const void *block = nullptr;
    size_t size = 0;
    la_int64_t offset = 0;
    // A wrong checksum is only a warning to libarchive.
    int status = archive_read_data_block(zip, &block, &size, &offset);
    if (status == ARCHIVE_EOF)
      return contents;
    if (status != ARCHIVE_OK)
      return createStringError("the data is damaged or encrypted");
    contents += StringRef(static_cast<const char *>(block), size);
  }
}

Error readZip(StringRef bytes,
              llvm::function_ref<Error(StringRef, StringRef)> visit) {
  // libarchive does not open an archive that is only its end record.
  constexpr size_t endRecordBytes = 22;
  if (bytes.starts_with("PK\5\6") && bytes.size() == endRecordBytes)
    return Error::success();
  LocaleScope utf8("C.UTF-8");
  Archive zip(archive_read_new(), archive_read_free);
  // This reader goes by the directory at the end, as NumPy does.
  archive_read_support_format_zip_seekable(zip.get());
  // It computes the checksum of a block with a length of 32 bits.
  constexpr size_t blockBytes = 1 << 20;
  if (archive_read_open_memory2(zip.get(), bytes.data(), bytes.size(),
                                blockBytes) != ARCHIVE_OK)
    return createStringError("the archive is cut short or damaged");
  while (true) {
    archive_entry *member = nullptr;
    int status = archive_read_next_header(zip.get(), &member);
    if (status == ARCHIVE_EOF)
      return Error::success();
    if (status != ARCHIVE_OK || !archive_entry_pathname(member))
      return createStringError("the archive's directory is damaged");
    StringRef name = archive_entry_pathname(member);
    Expected<std::string> contents = readMember(zip.get());
    if (Error error = contents ? visit(name, *contents) : contents.takeError())
      return createStringError("member '" + name +
                               "': " + toString(std::move(error)));
  }
}

static bool writeMember(archive *zip, const ZipMember &member) {
  // A name is marked as UTF-8 only if it is.
  LocaleScope encoding(json::isUTF8(member.name) ? "C.UTF-8" : "C");
  std::unique_ptr<archive_entry, void (*)(archive_entry *)> entry(
      archive_entry_new(), archive_entry_free);
  archive_entry_set_pathname(entry.get(), member.name.c_str());
  archive_entry_set_mode(entry.get(), AE_IFREG | 0644);
  archive_entry_set_size(entry.get(), std::ssize(member.contents));
  if (archive_write_header(zip, entry.get()) != ARCHIVE_OK)
    return false;
  for (StringRef rest = member.contents; !rest.empty();) {
    la_ssize_t written = archive_write_data(zip, rest.data(), rest.size());
    if (written <= 0)
      return false;
    rest = rest.drop_front(written);
  }
  return true;
}

Error writeZip(raw_ostream &os, size_t count,
               llvm::function_ref<ZipMember(size_t)> getMember) {
  auto write = [](archive *, void *stream, const void *bytes,
                  size_t size) -> la_ssize_t {
    static_cast<raw_ostream *>(stream)->write(static_cast<const char *>(bytes),
                                              size);
    return size;
  };
  Archive zip(archive_write_new(), archive_write_free);
  archive_write_set_format_zip(zip.get());
  archive_write_zip_set_compression_store(zip.get());
  // No padding to whole blocks, as for a tape.
  archive_write_set_bytes_per_block(zip.get(), 0);
  if (archive_write_open(zip.get(), &os, nullptr, write, nullptr) !=
          ARCHIVE_OK ||
      !all_of(seq(count),
              [&](size_t index) {
                return writeMember(zip.get(), getMember(index));
              }) ||
      archive_write_close(zip.get()) != ARCHIVE_OK)
    return createStringError(Twine("cannot write the archive: ") +
                             StringRef(archive_error_string(zip.get())));
  return Error::success();
}

} // namespace kiln::tools

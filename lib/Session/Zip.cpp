// Gives minizip a buffer to read or a stream to write, in place of a path.

#include "Zip.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/Sequence.h"

#include <minizip/unzip.h>
#include <minizip/zip.h>

namespace kiln::tools {
using namespace llvm;

namespace {

/// What minizip takes for a file. It has either `input` or `output`.
struct ZipFile {
  uint64_t getSize() const { return output ? output->tell() : input.size(); }
  zlib_filefunc64_def getCallbacks();

  StringRef input;
  raw_pwrite_stream *output = nullptr;
  uint64_t position = 0;
};

zlib_filefunc64_def ZipFile::getCallbacks() {
  auto succeed = [](void *, void *) { return 0; };
  return {.zopen64_file = [](void *self, const void *, int) { return self; },
          .zread_file = [](void *self, void *, void *to, uLong size) -> uLong {
            auto &file = *static_cast<ZipFile *>(self);
            StringRef bytes = file.input.substr(file.position, size);
            copy(bytes, static_cast<char *>(to));
            file.position += bytes.size();
            return bytes.size();
          },
          .zwrite_file =
              [](void *self, void *, const void *from, uLong size) {
                auto &file = *static_cast<ZipFile *>(self);
                // It goes back only to fill in a member's header.
                if (file.position < file.getSize())
                  file.output->pwrite(static_cast<const char *>(from), size,
                                      file.position);
                else
                  file.output->write(static_cast<const char *>(from), size);
                file.position += size;
                return size;
              },
          .ztell64_file = [](void *self, void *) -> ZPOS64_T {
            return static_cast<ZipFile *>(self)->position;
          },
          .zseek64_file = [](void *self, void *, ZPOS64_T offset,
                             int origin) -> long {
            auto &file = *static_cast<ZipFile *>(self);
            if (origin != ZLIB_FILEFUNC_SEEK_SET)
              offset += origin == ZLIB_FILEFUNC_SEEK_CUR ? file.position
                                                         : file.getSize();
            file.position = offset;
            return offset <= file.getSize() ? 0 : -1;
          },
          .zclose_file = succeed,
          .zerror_file = succeed,
          .opaque = this};
}

/// minizip counts the bytes of one call in an `int`.
constexpr size_t zipChunkBytes = 1 << 20;

/// Grows with what is really there, whatever size the directory claims.
std::optional<std::string> readMember(unzFile zip, uint64_t size) {
  if (unzOpenCurrentFile(zip) != UNZ_OK)
    return std::nullopt;
  std::string contents;
  for (int count = 1; count > 0 && contents.size() < size;) {
    size_t done = contents.size();
    contents.resize(done + std::min(size - done, zipChunkBytes));
    count = unzReadCurrentFile(zip, &contents[done], contents.size() - done);
    contents.resize(done + std::max(count, 0));
  }
  // Closing compares the checksum.
  if (unzCloseCurrentFile(zip) != UNZ_OK || contents.size() != size)
    return std::nullopt;
  return contents;
}

bool writeMember(zipFile zip, const ZipMember &member) {
  constexpr uLong utf8Names = 1 << 11;
  // The first day that the format has, so that equal outputs give equal files.
  zip_fileinfo info{};
  info.tmz_date.tm_mday = 1;
  int status = zipOpenNewFileInZip4_64(
      zip, member.name.c_str(), &info, nullptr, 0, nullptr, 0, nullptr,
      /*method=*/0, /*level=*/0, /*raw=*/0, /*windowBits=*/0, /*memLevel=*/0,
      /*strategy=*/0, /*password=*/nullptr, 0, /*versionMadeBy=*/0, utf8Names,
      /*zip64=*/1);
  for (StringRef rest = member.contents; status == ZIP_OK && !rest.empty();
       rest = rest.substr(zipChunkBytes))
    status = zipWriteInFileInZip(zip, rest.data(),
                                 std::min(rest.size(), zipChunkBytes));
  return status == ZIP_OK && zipCloseFileInZip(zip) == ZIP_OK;
}

} // namespace

Error readZip(StringRef archive,
              llvm::function_ref<Error(StringRef, StringRef)> visit) {
  // minizip does not open an archive that is only its end record.
  constexpr size_t endRecordBytes = 22;
  if (archive.starts_with("PK\5\6") && archive.size() == endRecordBytes)
    return Error::success();
  ZipFile file{.input = archive};
  zlib_filefunc64_def callbacks = file.getCallbacks();
  unzFile zip = unzOpen2_64("", &callbacks);
  if (!zip)
    return createStringError("the archive is cut short or damaged");
  scope_exit close([&] { unzClose(zip); });

  unz_global_info64 directory{};
  unzGetGlobalInfo64(zip, &directory);
  std::vector<char> name(UINT16_MAX);
  for (uint64_t index : seq<uint64_t>(directory.number_entry)) {
    unz_file_info64 info{};
    if ((index ? unzGoToNextFile(zip) : unzGoToFirstFile(zip)) != UNZ_OK ||
        unzGetCurrentFileInfo64(zip, &info, name.data(), name.size(), nullptr,
                                0, nullptr, 0) != UNZ_OK)
      return createStringError("the archive's directory is damaged");
    StringRef member(name.data(), info.size_filename);
    auto refuse = [&](const Twine &reason) {
      return createStringError("member '" + member + "': " + reason);
    };
    if (member.contains('\0'))
      return refuse("the name is damaged");
    if (info.compression_method != 0 && info.compression_method != Z_DEFLATED)
      return refuse("only deflate compression is supported");
    std::optional<std::string> contents =
        readMember(zip, info.uncompressed_size);
    if (!contents)
      return refuse("the data is damaged");
    if (Error error = visit(member, *contents))
      return refuse(toString(std::move(error)));
  }
  return Error::success();
}

Error writeZip(raw_pwrite_stream &os, size_t count,
               llvm::function_ref<ZipMember(size_t)> getMember) {
  ZipFile file{.input = {}, .output = &os};
  zlib_filefunc64_def callbacks = file.getCallbacks();
  zipFile zip = zipOpen2_64("", APPEND_STATUS_CREATE, nullptr, &callbacks);
  bool isWritten = zip && all_of(seq(count), [&](size_t index) {
                     return writeMember(zip, getMember(index));
                   });
  if (zipClose(zip, nullptr) != ZIP_OK || !isWritten)
    return createStringError("the archive cannot be written");
  return Error::success();
}

} // namespace kiln::tools

// Reads and writes zip archives. Each member's data follows a local header, and
// a directory at the end repeats those headers with their offsets.

#include "Zip.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CRC.h"
#include "llvm/Support/EndianStream.h"

#include <array>
#include <optional>
#include <utility>

#define ZLIB_CONST
#include <zlib.h>

using namespace llvm;

namespace kiln::cli {
namespace {

constexpr StringLiteral localMagic = "PK\3\4";
constexpr StringLiteral directoryMagic = "PK\1\2";
constexpr StringLiteral endMagic = "PK\5\6";
constexpr StringLiteral end64Magic = "PK\6\6";
constexpr StringLiteral locator64Magic = "PK\6\7";

constexpr uint16_t stored = 0;
constexpr uint16_t deflated = 8;
constexpr uint16_t zip64Version = 45;
constexpr uint16_t zip64FieldId = 1;
/// A 32-bit field with this value is continued in a 64-bit one.
constexpr uint32_t seeZip64 = 0xffffffff;

/// Little-endian fields in sequence. Reading past the end gives zeros.
class Fields {
public:
  explicit Fields(StringRef bytes) : rest(bytes) {}

  StringRef bytes(uint64_t count) {
    StringRef taken = rest.take_front(count);
    rest = rest.substr(count);
    return taken;
  }

  uint64_t number(unsigned width) {
    uint64_t value = 0;
    for (uint8_t byte : reverse(bytes(width)))
      value = value << 8 | byte;
    return value;
  }

  bool consume(StringRef magic) { return rest.consume_front(magic); }
  bool empty() const { return rest.empty(); }

private:
  StringRef rest;
};

struct Member {
  StringRef name;
  uint64_t method = 0;
  uint64_t checksum = 0;
  uint64_t size = 0;
  uint64_t packedSize = 0;
  uint64_t offset = 0;
};

/// The directory's bytes, which the records at the end of the archive locate.
std::optional<StringRef> findDirectory(StringRef archive) {
  size_t end = archive.rfind(endMagic);
  if (end == StringRef::npos)
    return std::nullopt;
  Fields fields(archive.substr(end + 12));
  unsigned width = 4;
  constexpr size_t locatorBytes = 20;
  Fields locator(archive.take_front(end).take_back(locatorBytes));
  if (locator.consume(locator64Magic)) {
    locator.bytes(4); // The disk number.
    fields = Fields(archive.substr(locator.number(8)).substr(40));
    width = 8;
  }
  uint64_t size = fields.number(width);
  StringRef directory = archive.substr(fields.number(width), size);
  return directory.size() == size ? std::optional(directory) : std::nullopt;
}

Member readDirectoryEntry(Fields &fields) {
  Member member;
  fields.bytes(6); // Versions and flags.
  member.method = fields.number(2);
  fields.bytes(4); // Time and date.
  member.checksum = fields.number(4);
  member.packedSize = fields.number(4);
  member.size = fields.number(4);
  uint64_t nameBytes = fields.number(2);
  uint64_t extraBytes = fields.number(2);
  uint64_t commentBytes = fields.number(2);
  fields.bytes(8); // Disk number and attributes.
  member.offset = fields.number(4);
  member.name = fields.bytes(nameBytes);
  for (Fields extras(fields.bytes(extraBytes)); !extras.empty();) {
    uint64_t id = extras.number(2);
    Fields extra(extras.bytes(extras.number(2)));
    for (uint64_t *value : {&member.size, &member.packedSize, &member.offset})
      if (id == zip64FieldId && *value == seeZip64)
        *value = extra.number(8);
  }
  fields.bytes(commentBytes);
  return member;
}

StringRef packedContents(StringRef archive, const Member &member) {
  Fields local(archive.substr(member.offset).substr(26));
  uint64_t nameBytes = local.number(2);
  local.bytes(nameBytes + local.number(2));
  return local.bytes(member.packedSize);
}

/// Stops at the first fault, or beyond `size`, which the caller then reports.
std::string inflateRaw(StringRef packed, uint64_t size) {
  std::string contents;
  z_stream stream{};
  std::array<uint8_t, 1 << 16> chunk;
  int status = inflateInit2(&stream, -MAX_WBITS);
  while (status == Z_OK && contents.size() <= size) {
    stream.next_in = packed.bytes_begin() + stream.total_in;
    stream.avail_in = packed.substr(stream.total_in, chunk.size()).size();
    stream.next_out = chunk.data();
    stream.avail_out = chunk.size();
    status = inflate(&stream, Z_NO_FLUSH);
    contents.append(chunk.data(), stream.next_out);
  }
  inflateEnd(&stream);
  return contents;
}

uint32_t checksum(StringRef contents) {
  return llvm::crc32(arrayRefFromStringRef(contents));
}

template <typename... Ts>
void put(raw_ostream &os, Ts... values) {
  (support::endian::write(os, values, endianness::little), ...);
}

} // namespace

Error readZip(StringRef archive,
              function_ref<Error(StringRef, StringRef)> visit) {
  std::optional<StringRef> directory = findDirectory(archive);
  if (!directory)
    return createStringError("the archive is cut short or damaged");
  for (Fields fields(*directory); !fields.empty();) {
    if (!fields.consume(directoryMagic))
      return createStringError("the archive's directory is damaged");
    Member member = readDirectoryEntry(fields);
    auto refuse = [&](const Twine &reason) {
      return createStringError("member '" + member.name + "': " + reason);
    };
    StringRef contents = packedContents(archive, member);
    std::string inflated;
    if (member.method == deflated) {
      inflated = inflateRaw(contents, member.size);
      contents = inflated;
    } else if (member.method != stored) {
      return refuse("only deflate compression is supported");
    }
    if (contents.size() != member.size || checksum(contents) != member.checksum)
      return refuse("the data is damaged");
    if (Error error = visit(member.name, contents))
      return refuse(toString(std::move(error)));
  }
  return Error::success();
}

void ZipWriter::add(StringRef name, StringRef contents) {
  constexpr uint16_t utf8Names = 1 << 11;
  constexpr uint32_t firstOfJanuary1980 = 0x21 << 16;
  uint64_t size = contents.size();
  uint64_t offset = os.tell();
  uint32_t crc = checksum(contents);
  auto putHeader = [&](raw_ostream &to, uint16_t extraBytes) {
    put(to, zip64Version, utf8Names, stored, firstOfJanuary1980, crc, seeZip64,
        seeZip64, uint16_t(name.size()), extraBytes);
  };

  os << localMagic;
  putHeader(os, 20);
  os << name;
  put(os, zip64FieldId, uint16_t(16), size, size);
  os << contents;

  raw_string_ostream entry(directory);
  entry << directoryMagic;
  put(entry, zip64Version);
  putHeader(entry, 28);
  entry.write_zeros(10); // Comment length, disk number and attributes.
  put(entry, seeZip64);
  entry << name;
  put(entry, zip64FieldId, uint16_t(24), size, size, offset);
  ++memberCount;
}

void ZipWriter::finish() {
  uint64_t directoryOffset = os.tell();
  os << directory;
  uint64_t end64Offset = os.tell();
  os << end64Magic;
  put(os, /*bytes that follow*/ uint64_t(44), zip64Version, zip64Version,
      /*disk numbers*/ uint64_t(0), memberCount, memberCount,
      uint64_t(directory.size()), directoryOffset);
  os << locator64Magic;
  put(os, /*disk number*/ uint32_t(0), end64Offset, /*disks*/ uint32_t(1));
  os << endMagic;
  put(os, /*disk numbers*/ uint32_t(0), /*member counts*/ seeZip64, seeZip64,
      seeZip64, /*comment length*/ uint16_t(0));
}

} // namespace kiln::cli

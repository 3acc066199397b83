// Mutates one field of a protobuf message at a time. A change of plain bytes
// nearly always breaks an enclosing length, and so never passes the parser.

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/DataExtractor.h"
#include "llvm/Support/LEB128.h"

#include <array>
#include <cstring>
#include <random>
#include <string>
#include <vector>

extern "C" size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t limit);

using llvm::StringRef;

namespace {

enum WireType : uint8_t { Varint = 0, Delimited = 2, Fixed32 = 5 };

struct Field {
  uint64_t getType() const { return tag & 7; }

  uint64_t tag = 0;
  /// The encoded value, without a length.
  std::string payload;
};
using Message = std::vector<Field>;

std::string encode(uint64_t number) {
  std::string bytes;
  llvm::raw_string_ostream os(bytes);
  llvm::encodeULEB128(number, os);
  return bytes;
}

std::string encode(const Message &message) {
  std::string bytes;
  for (const Field &field : message)
    bytes +=
        encode(field.tag) +
        (field.getType() == Delimited ? encode(field.payload.size()) : "") +
        field.payload;
  return bytes;
}

/// Empty unless `bytes` look like a message.
Message decode(StringRef bytes) {
  llvm::DataExtractor in(bytes, /*IsLittleEndian=*/true, /*AddressSize=*/8);
  llvm::DataExtractor::Cursor cursor(0);
  Message message;
  bool isValid = true;
  while (isValid && cursor && !in.eof(cursor)) {
    Field &field = message.emplace_back(Field{in.getULEB128(cursor), ""});
    if (field.getType() == Varint)
      field.payload = encode(in.getULEB128(cursor));
    else if (field.getType() == Delimited)
      field.payload = in.getBytes(cursor, in.getULEB128(cursor));
    else
      field.payload = in.getBytes(cursor, sizeof(float));
    isValid = field.tag > 7 &&
              (field.getType() == Varint || field.getType() == Delimited ||
               field.getType() == Fixed32);
  }
  return llvm::errorToBool(cursor.takeError()) || !isValid ? Message()
                                                           : message;
}

Message getInner(const Field &field) {
  return field.getType() == Delimited ? decode(field.payload) : Message();
}

/// How much there is to change in a field. Numbers count more than names.
int weigh(const Field &field) {
  constexpr int kNumber = 8;
  if (Message inner = getInner(field); !inner.empty())
    return llvm::sum_of(llvm::map_range(inner, weigh));
  bool isName = field.getType() == Delimited &&
                llvm::all_of(field.payload, llvm::isPrint);
  return isName ? 1 : kNumber;
}

class Mutator {
public:
  explicit Mutator(unsigned seed) : random(seed) {}

  /// Changes one field, at any depth.
  void mutate(Message &message);
  /// Takes a field of `donor`, at any depth, to the same place in `message`.
  void cross(Message &message, const Message &donor);

private:
  size_t pick(size_t count) { return random() % count; }
  uint64_t pickNumber();
  void mutateValue(Field &field);

  std::minstd_rand random;
};

/// Sizes and axes go wrong near zero, and where their products overflow.
uint64_t Mutator::pickNumber() {
  constexpr std::array exponents = {8, 16, 20, 30, 31, 32, 40, 47, 62, 63};
  if (pick(3) != 0)
    return pick(2) ? pick(9) - 3 : pick(32);
  uint64_t near =
      (uint64_t{1} << exponents[pick(exponents.size())]) + pick(3) - 1;
  return pick(4) ? near : -near;
}

void Mutator::mutateValue(Field &field) {
  std::string &bytes = field.payload;
  uint64_t number = pickNumber();
  size_t size = bytes.size();
  if (field.getType() == Varint) {
    bytes = encode(number);
  } else if (size >= sizeof(number) && pick(2)) {
    // An element of a tensor's raw data.
    std::memcpy(&bytes[pick(size / sizeof(number)) * sizeof(number)], &number,
                sizeof(number));
  } else {
    bytes.resize(field.getType() == Fixed32 ? size : size + sizeof(number));
    size = LLVMFuzzerMutate(reinterpret_cast<uint8_t *>(bytes.data()), size,
                            bytes.size());
    bytes.resize(field.getType() == Fixed32 ? sizeof(float) : size);
  }
}

void Mutator::mutate(Message &message) {
  auto weights = llvm::map_range(message, weigh);
  auto field = message.begin() + std::discrete_distribution<int>(
                                     weights.begin(), weights.end())(random);
  auto other = message.begin() + pick(message.size());
  Message inner = getInner(*field);
  size_t choice = pick(inner.empty() ? 16 : 64);
  if (choice == 0) {
    message.erase(field);
  } else if (choice == 1) {
    message.insert(other, Field(*field));
  } else if (choice == 2) {
    std::iter_swap(field, other);
  } else if (inner.empty()) {
    mutateValue(*field);
  } else {
    mutate(inner);
    field->payload = encode(inner);
  }
}

void Mutator::cross(Message &message, const Message &donor) {
  const Field &gift = donor[pick(donor.size())];
  std::vector<Field *> peers;
  for (Field &field : message)
    if (field.tag == gift.tag)
      peers.push_back(&field);
  if (peers.empty() || pick(8) == 0)
    return message.push_back(gift);
  Field &peer = *peers[pick(peers.size())];
  Message inner = getInner(peer), given = getInner(gift);
  if (inner.empty() || given.empty() || pick(4) == 0) {
    peer = gift;
    return;
  }
  cross(inner, given);
  peer.payload = encode(inner);
}

size_t store(const Message &message, uint8_t *data, size_t limit) {
  return encode(message).copy(reinterpret_cast<char *>(data), limit);
}

} // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size,
                                          size_t limit, unsigned seed) {
  Message message = decode(llvm::toStringRef({data, size}));
  // Some plain changes remain, for the parser's sake.
  if (message.empty() || seed % 32 == 0)
    return LLVMFuzzerMutate(data, size, limit);
  Mutator(seed).mutate(message);
  return store(message, data, limit);
}

extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t *first,
                                            size_t firstSize,
                                            const uint8_t *second,
                                            size_t secondSize, uint8_t *result,
                                            size_t limit, unsigned seed) {
  Message message = decode(llvm::toStringRef({first, firstSize}));
  Message donor = decode(llvm::toStringRef({second, secondSize}));
  if (!donor.empty())
    Mutator(seed).cross(message, donor);
  return store(message, result, limit);
}

// The memory, streams and code of the stand-in driver's GPUs.

#include "StandIn.h"

#include "kiln/Runtime/Support.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <map>
#include <sstream>
#include <string_view>
#include <tuple>
#include <utility>

namespace standin {

/// The artifact that starts at `start` in this process, or nothing.
/// `memory` is /proc/self/mem, which survives another thread's munmap.
static std::vector<char> readArtifact(int memory, uint64_t start) {
  std::array<char, 56> header = {};
  if (pread(memory, header.data(), header.size(), start) < 0 ||
      std::string_view(header.data(), 5) != "\x89KILN")
    return {};
  uint64_t weightOffset = 0, weightBytes = 0;
  std::memcpy(&weightOffset, &header[40], sizeof(weightOffset));
  std::memcpy(&weightBytes, &header[48], sizeof(weightBytes));
  // Stray bytes may start as an artifact does.
  if (weightOffset + weightBytes > INT32_MAX)
    return {};
  std::vector<char> bytes(weightOffset + weightBytes);
  if (pread(memory, bytes.data(), bytes.size(), start) < 0)
    return {};
  return bytes;
}

static bool takeVariant(std::span<const char> bytes, Program &program) {
  Artifact artifact;
  if (bytes.empty() || decodeArtifact(bytes, artifact) != KILN_OK)
    return false;
  for (const Variant &variant : artifact.metadata.variants) {
    const Code *ptx = variant.findCode(ptxCodeKind);
    if (!ptx || !std::ranges::equal(artifact.getBytes(*ptx), program.ptx))
      continue;
    program.variant = variant;
    auto emulated = artifact.getBytes(*variant.findCode(emulatorCodeKind));
    program.code.assign(emulated.begin(), emulated.end());
    return true;
  }
  return false;
}

/// A model that was just compiled is a mapped memfd. One that was loaded is a
/// copy, at any page of the anonymous memory, which takes longer to search.
static bool findLoadedVariant(Program &program, bool isCopy) {
  OwnedFd memory(open("/proc/self/mem", O_RDONLY | O_CLOEXEC));
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (isCopy ? line.find(" rw-p 00000000 00:00 ") == line.npos
               : line.find("memfd:") == line.npos)
      continue;
    uint64_t start = std::stoull(line, nullptr, 16);
    uint64_t end = std::stoull(line.substr(line.find('-') + 1), nullptr, 16);
    for (uint64_t page = start; page < (isCopy ? end : start + 1); page += 4096)
      if (takeVariant(readArtifact(memory.fd, page), program))
        return true;
  }
  return false;
}

/// The tuner loads each model many times.
static bool findVariant(Program &program) {
  static std::map<std::string, std::pair<Variant, decltype(Program::code)>>
      seen;
  if (auto found = seen.find(program.ptx); found != seen.end())
    std::tie(program.variant, program.code) = found->second;
  else if (findLoadedVariant(program, /*isCopy=*/false) ||
           findLoadedVariant(program, /*isCopy=*/true))
    seen[program.ptx] = {program.variant, program.code};
  else
    return false;
  return true;
}

void loadEmulatorCode(Program &program) {
  REQUIRE(findVariant(program), "the image is not the PTX of any artifact");
  REQUIRE(openDevice("emulator", program.emulator) == KILN_OK &&
              program.emulator->load(program.code, program.variant.kernels) ==
                  KILN_OK &&
              program.emulator->createQueue({}, program.queue) == KILN_OK,
          kiln_last_error());
}

std::vector<size_t> readParameters(const std::string &ptx,
                                   const std::string &entry) {
  size_t start = ptx.find(".entry " + entry + "(");
  if (start == ptx.npos)
    return {};
  std::istringstream list(ptx.substr(start, ptx.find(')', start) - start));
  std::vector<size_t> parameters;
  for (std::string text; std::getline(list, text, ',');) {
    auto has = [&](const char *word) { return text.find(word) != text.npos; };
    bool isMap = has("[128]") && (has(".align 64 ") || has(".align 128 "));
    REQUIRE(isMap || has(".u64") || has(".b64"),
            "a parameter is neither 64 bits nor an aligned tensor map");
    parameters.push_back(isMap ? 128 : 8);
  }
  return parameters;
}

uint64_t Machine::allocate(Gpu &gpu, size_t bytes) {
  auto pages = std::make_shared<Memory>();
  REQUIRE(pages->reserve(bytes, "a block") == KILN_OK, kiln_last_error());
  std::memset(pages->data(), 0xff, bytes);
  // Only the alignment of 256 bytes is promised.
  uint64_t address = alignUp(nextAddress, 4096) + 256;
  nextAddress = address + bytes + 1;
  blocks[address] = {&gpu, bytes, Allocation(pages, pages->data())};
  gpu.usedBytes += bytes;
  return address;
}

void Machine::release(Gpu &gpu, uint64_t address) {
  auto block = blocks.find(address);
  REQUIRE(block != blocks.end() && block->second.gpu == &gpu,
          "this is no allocation of the current context");
  REQUIRE(!isUsedBefore({serial + 1, {}, {address}, {}}),
          "work that uses the memory has not been waited for");
  gpu.usedBytes -= block->second.bytes;
  blocks.erase(block);
}

uint64_t Machine::findBlock(uint64_t address) const {
  auto after = blocks.upper_bound(address);
  if (after == blocks.begin())
    return 0;
  const auto &[start, block] = *std::prev(after);
  return address <= start + block.bytes ? start : 0;
}

char *Machine::translate(const Gpu &gpu, uint64_t address, size_t bytes) const {
  uint64_t start = findBlock(address);
  REQUIRE(start != 0, "the address is in no allocation");
  const Block &block = blocks.at(start);
  REQUIRE(block.gpu == &gpu, "the address is on another GPU");
  REQUIRE(address + bytes <= start + block.bytes,
          "the range leaves its allocation");
  return block.memory.get() + (address - start);
}

Stream &Machine::createStream(Gpu &gpu) {
  streams.emplace_back().gpu = &gpu;
  return streams.back();
}

Mark Machine::enqueue(Stream &stream, Work work) {
  work.serial = ++serial;
  if (stream.captured)
    stream.captured->push_back(std::move(work));
  else
    stream.pending.push_back(std::move(work));
  return {&stream, serial};
}

/// Whether earlier work that has not run yet conflicts with `work`.
bool Machine::isUsedBefore(const Work &work) const {
  auto share = [&](const std::vector<uint64_t> &a,
                   const std::vector<uint64_t> &b) {
    return std::ranges::find_first_of(a, b, [&](uint64_t x, uint64_t y) {
             return findBlock(x) != 0 && findBlock(x) == findBlock(y);
           }) != a.end();
  };
  for (const Stream &stream : streams)
    for (const Work &other : stream.pending)
      if (other.serial < work.serial &&
          (share(other.writes, work.reads) ||
           share(other.writes, work.writes) || share(other.reads, work.writes)))
        return true;
  return false;
}

void Machine::reach(Mark mark) {
  while (mark.stream && !mark.stream->pending.empty() &&
         mark.stream->pending.front().serial <= mark.serial) {
    Work work = std::move(mark.stream->pending.front());
    mark.stream->pending.pop_front();
    REQUIRE(!isUsedBefore(work),
            "two streams use the same memory in no fixed order");
    work.run();
  }
}

} // namespace standin

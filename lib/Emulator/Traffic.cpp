// The model of memory behind the counters: 32 banks of 4 bytes that serve 128
// bytes a pass, and global sectors of 32 bytes.

#include "Traffic.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace kiln::emulator {

constexpr uint32_t lanes = 32, banks = 32, bankBytes = 4;

Counters &Counters::operator+=(const Counters &other) {
  for (auto [name, count] : counterFields)
    this->*count += other.*count;
  return *this;
}

static void keepDistinct(std::vector<uint64_t> &values) {
  std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
}

/// Calls `visit` for each run of `values` on which `getKey` agrees.
template <typename T, typename GetKey, typename Visit>
static void forEachRun(std::span<T> values, GetKey getKey, Visit visit) {
  while (!values.empty()) {
    size_t size = 1;
    while (size < values.size() && getKey(values[size]) == getKey(values[0]))
      ++size;
    visit(values.first(size));
    values = values.subspan(size);
  }
}

void Traffic::prepare(const Program &program) {
  lines.assign(program.lines.size(), {});
  siteLines = program.siteLines;
}

void Traffic::reset(size_t warps) {
  logs.resize(warps);
  for (std::vector<Entry> &log : logs)
    log.clear();
}

void Traffic::add(uint32_t thread, uint32_t site, bool isShared, bool isWrite,
                  uint64_t address, uint32_t bytes, uint32_t alignment) {
  for (uint16_t piece = 0; bytes != 0; ++piece) {
    uint8_t size = std::min(std::bit_floor(bytes), alignment);
    logs[thread / lanes].push_back({address, site, piece, 0,
                                    static_cast<uint8_t>(thread % lanes), size,
                                    isShared, isWrite});
    address += size;
    bytes -= size;
  }
}

void Traffic::flush(uint32_t warp) {
  std::vector<Entry> &log = logs[warp];
  auto getSource = [](const Entry &entry) {
    return uint64_t{entry.site} << 32 | entry.piece << 1 | entry.isShared;
  };
  // Until it is known, the turn keeps the entries of a site in their order.
  for (size_t i = 0; i < log.size(); ++i)
    log[i].turn = i;
  std::ranges::sort(log, {}, [&](const Entry &entry) {
    return std::pair(getSource(entry), entry.turn);
  });
  forEachRun(std::span(log), getSource, [&](std::span<Entry> entries) {
    std::array<uint32_t, lanes> turns = {};
    for (Entry &entry : entries)
      entry.turn = turns[entry.lane]++;
    std::ranges::sort(entries, {}, [](const Entry &entry) {
      return uint64_t{entry.turn} * lanes + entry.lane;
    });
    forEachRun(
        entries, [](const Entry &entry) { return entry.turn; },
        [&](std::span<const Entry> request) {
          request[0].isShared ? countShared(request) : countGlobal(request);
        });
  });
  log.clear();
}

void Traffic::countShared(std::span<const Entry> request) {
  Counters &counters = lines[siteLines[request[0].site]];
  ++counters.sharedRequests;
  // Wide accesses are served a half or a quarter of the warp at a time.
  uint32_t lanesAtOnce =
      banks * bankBytes / std::max<uint32_t>(request[0].bytes, bankBytes);
  forEachRun(
      request, [&](const Entry &entry) { return entry.lane / lanesAtOnce; },
      [&](std::span<const Entry> phase) {
        // Aligned accesses collide in all their banks or in none, so the first
        // word of each will do. Lanes that want the same word share it.
        units.clear();
        for (const Entry &entry : phase)
          units.push_back(entry.address / bankBytes);
        keepDistinct(units);
        std::array<int, banks> passes = {};
        for (uint64_t word : units)
          ++passes[word % banks];
        counters.bankConflicts += std::ranges::max(passes) - 1;
      });
}

void Traffic::countGlobal(std::span<const Entry> request) {
  Counters &counters = lines[siteLines[request[0].site]];
  ++counters.globalRequests;
  units.clear();
  for (const Entry &entry : request)
    units.push_back(entry.address);
  keepDistinct(units);
  uint64_t usefulBytes = units.size() * request[0].bytes;
  for (uint64_t &unit : units)
    unit /= sectorBytes;
  keepDistinct(units);
  (request[0].isWrite ? counters.globalWriteBytes : counters.globalReadBytes) +=
      units.size() * sectorBytes;
  // Bytes that lie side by side may still start inside a sector.
  if (units.size() > (usefulBytes + sectorBytes - 1) / sectorBytes + 1)
    ++counters.uncoalescedRequests;
}

} // namespace kiln::emulator

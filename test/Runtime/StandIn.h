// The GPUs behind the stand-in CUDA driver. They are as unhelpful as NVIDIA's
// documentation allows: their addresses crash the host, and work runs only once
// something waits for it. A broken rule ends the process.

#pragma once

#include "kiln/Runtime/Driver.h"

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#define REQUIRE(condition, rule)                                               \
  do {                                                                         \
    if (!(condition)) {                                                        \
      std::fprintf(stderr, "stand-in driver: %s: %s\n", __func__, rule);       \
      std::abort();                                                            \
    }                                                                          \
  } while (false)

namespace standin {
using namespace kiln::runtime;

struct Gpu {
  int retained = 0;
  size_t usedBytes = 0;
  /// Set by a kernel's fault, after which the context is of no more use.
  bool hasFaulted = false;
  /// Set by a kernel that never ends.
  bool isHung = false;
};

struct Block {
  Gpu *gpu;
  size_t bytes;
  Allocation memory;
};

struct Stream;

struct Work {
  /// Tells the order in which work was handed in.
  uint64_t serial = 0;
  std::vector<uint64_t> reads, writes;
  std::function<void()> run;
};

struct Stream {
  Gpu *gpu = nullptr;
  std::deque<Work> pending;
  /// Not null during a capture.
  std::unique_ptr<std::vector<Work>> captured;
};

/// A point in a stream.
struct Mark {
  Stream *stream = nullptr;
  uint64_t serial = 0;
};

/// A loaded module. Its kernels run on the emulator.
struct Program {
  Gpu *gpu = nullptr;
  std::string ptx;
  Variant variant;
  std::vector<char> code;
  std::unique_ptr<Device> emulator;
  std::unique_ptr<Queue> queue;
};

/// Finds the emulator's code for `program.ptx`, in an artifact that this
/// process has loaded.
void loadEmulatorCode(Program &program);

/// For each parameter of a PTX entry, its bytes. Empty if there is no entry.
std::vector<size_t> readParameters(const std::string &ptx,
                                   const std::string &entry);

class Machine {
public:
  uint64_t allocate(Gpu &gpu, size_t bytes);
  void release(Gpu &gpu, uint64_t address);
  /// The start of the block that holds `address`, or 0.
  uint64_t findBlock(uint64_t address) const;
  /// Where `bytes` at `address` really are.
  char *translate(const Gpu &gpu, uint64_t address, size_t bytes) const;

  Stream &createStream(Gpu &gpu);
  Mark enqueue(Stream &stream, Work work);
  /// Runs the work up to `mark`, and nothing that it does not depend on.
  void reach(Mark mark);

  std::map<uint64_t, Block> blocks;

private:
  bool isUsedBefore(const Work &work) const;

  /// Kept after they are destroyed, since their work goes on.
  std::deque<Stream> streams;
  uint64_t serial = 0;
  /// No x86-64 or AArch64 process can read here, and no address is used twice.
  uint64_t nextAddress = uint64_t{1} << 54;
};

} // namespace standin

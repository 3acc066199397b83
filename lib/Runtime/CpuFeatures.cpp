// Finds out which instructions this CPU and its operating system support.

#include "kiln/Runtime/CpuFeatures.h"

#include <array>
#include <cstdint>
#include <span>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

using namespace kiln;

namespace {

/// A word of feature bits: a CPUID leaf, subleaf and register on x86, and an
/// entry of the auxiliary vector on AArch64.
enum Word : uint8_t {
  Leaf1Ecx,
  Leaf1Edx,
  Leaf7Ebx,
  Leaf7Ecx,
  Leaf7Edx,
  Leaf7Sub1Eax,
  Leaf7Sub1Edx,
  Extended1Ecx,
  Hwcap,
  Hwcap2,
  WordCount
};

/// The bits of x86's XCR0 which say that the system saves a set of registers.
enum SavedState : uint32_t { Base = 0, Ymm = 0x06, Zmm = 0xe6, Tmm = 0x60000 };

struct Feature {
  std::string_view name;
  Word word;
  unsigned bit;
  SavedState state = Base;
};

struct HostBits {
  std::array<uint64_t, WordCount> words = {};
  uint64_t savedState = 0;
};

} // namespace

static constexpr auto x86Features = std::to_array<Feature>({
    {"sse", Leaf1Edx, 25},
    {"sse2", Leaf1Edx, 26},
    {"sse3", Leaf1Ecx, 0},
    {"ssse3", Leaf1Ecx, 9},
    {"sse4.1", Leaf1Ecx, 19},
    {"sse4.2", Leaf1Ecx, 20},
    {"movbe", Leaf1Ecx, 22},
    {"popcnt", Leaf1Ecx, 23},
    {"lzcnt", Extended1Ecx, 5},
    {"bmi", Leaf7Ebx, 3},
    {"bmi2", Leaf7Ebx, 8},
    {"gfni", Leaf7Ecx, 8},
    {"avx", Leaf1Ecx, 28, Ymm},
    {"avx2", Leaf7Ebx, 5, Ymm},
    {"fma", Leaf1Ecx, 12, Ymm},
    {"f16c", Leaf1Ecx, 29, Ymm},
    {"avxvnni", Leaf7Sub1Eax, 4, Ymm},
    {"avxvnniint8", Leaf7Sub1Edx, 4, Ymm},
    {"avxneconvert", Leaf7Sub1Edx, 5, Ymm},
    {"avx512f", Leaf7Ebx, 16, Zmm},
    {"avx512dq", Leaf7Ebx, 17, Zmm},
    {"avx512cd", Leaf7Ebx, 28, Zmm},
    {"avx512bw", Leaf7Ebx, 30, Zmm},
    {"avx512vl", Leaf7Ebx, 31, Zmm},
    {"avx512vbmi", Leaf7Ecx, 1, Zmm},
    {"avx512vbmi2", Leaf7Ecx, 6, Zmm},
    {"avx512vnni", Leaf7Ecx, 11, Zmm},
    {"avx512bitalg", Leaf7Ecx, 12, Zmm},
    {"avx512vpopcntdq", Leaf7Ecx, 14, Zmm},
    {"avx512fp16", Leaf7Edx, 23, Zmm},
    {"avx512bf16", Leaf7Sub1Eax, 5, Zmm},
    {"amx-tile", Leaf7Edx, 24, Tmm},
    {"amx-int8", Leaf7Edx, 25, Tmm},
    {"amx-bf16", Leaf7Edx, 22, Tmm},
});

static constexpr auto aarch64Features = std::to_array<Feature>({
    {"fp-armv8", Hwcap, 0},
    {"neon", Hwcap, 1},
    {"fullfp16", Hwcap, 10},
    {"rdm", Hwcap, 12},
    {"dotprod", Hwcap, 20},
    {"sve", Hwcap, 22},
    {"fp16fml", Hwcap, 23},
    {"sve2", Hwcap2, 1},
    {"i8mm", Hwcap2, 13},
    {"bf16", Hwcap2, 14},
});

static std::span<const Feature> getFeatures(std::string_view arch) {
  if (arch == "x86_64")
    return x86Features;
  if (arch == "aarch64")
    return aarch64Features;
  return {};
}

#if defined(__x86_64__)

std::string_view runtime::getHostArch() { return "x86_64"; }

static HostBits readHostBits() {
  struct Registers {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  };
  // A leaf that the CPU lacks reads as zeros.
  auto cpuid = [](unsigned leaf, unsigned subleaf) {
    Registers r;
    __get_cpuid_count(leaf, subleaf, &r.eax, &r.ebx, &r.ecx, &r.edx);
    return r;
  };
  Registers leaf1 = cpuid(1, 0);
  Registers leaf7 = cpuid(7, 0);
  Registers leaf7Sub1 = leaf7.eax >= 1 ? cpuid(7, 1) : Registers();
  HostBits bits{{leaf1.ecx, leaf1.edx, leaf7.ebx, leaf7.ecx, leaf7.edx,
                 leaf7Sub1.eax, leaf7Sub1.edx, cpuid(0x80000001, 0).ecx}};
  if (leaf1.ecx & bit_OSXSAVE) {
    unsigned low = 0;
    asm volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
    bits.savedState = low;
  }
  return bits;
}

/// Linux refuses if a thread's signal stack is too small for AMX's registers.
static bool requestState(SavedState state) {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return state != Tmm ||
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

#elif defined(__aarch64__)

std::string_view runtime::getHostArch() { return "aarch64"; }

static HostBits readHostBits() {
  HostBits bits;
  bits.words[Hwcap] = getauxval(AT_HWCAP);
  bits.words[Hwcap2] = getauxval(AT_HWCAP2);
  return bits;
}

static bool requestState(SavedState) { return true; }

#else
#error "The runtime cannot check CPU features on this architecture"
#endif

std::vector<std::string_view>
runtime::getCheckableFeatures(std::string_view arch) {
  std::vector<std::string_view> names;
  for (const Feature &feature : getFeatures(arch))
    names.push_back(feature.name);
  return names;
}

static bool enable(const Feature &feature, const HostBits &bits) {
  return (bits.words[feature.word] >> feature.bit & 1) &&
         (bits.savedState & feature.state) == feature.state &&
         requestState(feature.state);
}

std::vector<std::string_view> runtime::getHostFeatures() {
  HostBits bits = readHostBits();
  std::vector<std::string_view> names;
  for (const Feature &feature : getFeatures(getHostArch()))
    if (enable(feature, bits))
      names.push_back(feature.name);
  return names;
}

std::vector<std::string>
runtime::findMissingFeatures(std::vector<std::string> names) {
  HostBits bits = readHostBits();
  for (const Feature &feature : getFeatures(getHostArch()))
    std::erase_if(names, [&](const std::string &name) {
      return name == feature.name && enable(feature, bits);
    });
  return names;
}

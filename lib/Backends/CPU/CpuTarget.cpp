// Describes the host, or a CPU that LLVM knows by name.

#include "kiln/Backends/CPU/CpuTarget.h"
#include "kiln/Backends/LLVM/Backend.h"
#include "kiln/Runtime/CpuFeatures.h"
#include "kiln/Target/Registry.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/MC/MCSubtargetInfo.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/TargetParser/AArch64TargetParser.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/TargetParser/X86TargetParser.h"

#include <unistd.h>

namespace kiln {
using namespace mlir;

SmallVector<StringRef> CpuTarget::getFeatureNames() const {
  SmallVector<StringRef> names;
  llvm::SplitString(features, names, "+,");
  return names;
}

bool CpuTarget::hasFeature(StringRef feature) const {
  return llvm::is_contained(getFeatureNames(), feature);
}

/// Those features of `cpu` that the runtime can check.
static std::vector<std::string_view> getFeatures(StringRef arch,
                                                 StringRef cpu) {
  initializeCpuBackEnds();
  llvm::Triple triple(getCpuTriple(arch));
  std::string error;
  std::unique_ptr<llvm::MCSubtargetInfo> subtarget(
      llvm::TargetRegistry::lookupTarget(triple, error)
          ->createMCSubtargetInfo(triple, cpu, ""));
  auto enabled = subtarget->getEnabledProcessorFeatures();
  auto features = runtime::getCheckableFeatures(arch);
  llvm::erase_if(features, [&](std::string_view name) {
    return llvm::none_of(
        enabled, [&](const auto &feature) { return name == feature.Key; });
  });
  return features;
}

/// Cache sizes are the smallest that are common with each instruction set.
static CpuTarget describe(StringRef name, StringRef arch, StringRef cpu,
                          ArrayRef<std::string_view> features) {
  CpuTarget target;
  target.name = name;
  target.triple = getCpuTriple(arch);
  target.cpu = cpu;
  target.features = llvm::join(
      llvm::map_range(features,
                      [](StringRef feature) { return "+" + feature.str(); }),
      ",");
  target.hasFma = target.hasFeature("fma") || target.hasFeature("neon");
  if (target.hasFeature("avx512f")) {
    target.vectorBytes = 64;
    target.vectorRegisters = 32;
    target.hasMaskRegisters = true;
    target.l2Bytes = 1 << 20;
  } else if (target.hasFeature("avx")) {
    target.vectorBytes = 32;
  } else if (target.hasFeature("neon")) {
    target.vectorRegisters = 32;
    target.l2Bytes = 512 << 10;
  }
  return target;
}

CpuTarget describeHostCpu() {
  CpuTarget target =
      describe("native", runtime::getHostArch(), llvm::sys::getHostCPUName(),
               runtime::getHostFeatures());
  auto readCacheSize = [](int query, int64_t &bytes) {
    if (int64_t reported = sysconf(query); reported > 0)
      bytes = reported;
  };
  readCacheSize(_SC_LEVEL1_DCACHE_SIZE, target.l1Bytes);
  readCacheSize(_SC_LEVEL2_CACHE_SIZE, target.l2Bytes);
  readCacheSize(_SC_LEVEL3_CACHE_SIZE, target.l3Bytes);
  return target;
}

std::optional<CpuTarget> lookupCpuTarget(StringRef name) {
  if (name == "native")
    return describeHostCpu();
  StringRef cpu = llvm::StringSwitch<StringRef>(name)
                      .Case("avx2", "x86-64-v3")
                      .Case("avx512", "x86-64-v4")
                      .Case("neon", "generic")
                      .Default(name);
  if (llvm::X86::parseArchX86(cpu, /*Only64Bit=*/true) != llvm::X86::CK_None)
    return describe(name, "x86_64", cpu, getFeatures("x86_64", cpu));
  if (name != "generic" && llvm::AArch64::parseCpu(cpu))
    return describe(name, "aarch64", cpu, getFeatures("aarch64", cpu));
  return std::nullopt;
}

FailureOr<CpuTarget> getCpuTarget(Operation *op) {
  return getTargetDescription<CpuTarget>(op, "CPU");
}

} // namespace kiln

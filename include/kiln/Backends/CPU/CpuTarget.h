// A CPU as data: what LLVM needs to generate code for it, and what a schedule
// needs to fit its registers and caches.

#pragma once

#include "kiln/Target/Attributes.h"

#include <cstdint>
#include <optional>
#include <string>

namespace kiln {

struct CpuTarget {
  /// As the user spelled it.
  std::string name;
  std::string triple;
  /// The LLVM CPU that code is tuned for. It adds no instructions.
  std::string cpu;
  /// The only features that code may use, as in "+avx2,+fma". The runtime can
  /// check each of them.
  std::string features;

  int64_t vectorBytes = 16;
  int64_t vectorRegisters = 16;
  /// Vector multiply-adds that can start in a cycle, and the cycles one takes.
  int64_t fmaUnits = 2;
  int64_t fmaLatency = 4;
  /// Data caches. The third level is shared between cores.
  int64_t l1Bytes = 32 << 10;
  int64_t l2Bytes = 256 << 10;
  int64_t l3Bytes = 8 << 20;
  /// Without it, a fused multiply-add is a call to libm.
  bool hasFma = false;
  bool hasMaskRegisters = false;

  /// The names in `features`, without "+".
  llvm::SmallVector<llvm::StringRef> getFeatureNames() const;
  bool hasFeature(llvm::StringRef feature) const;
};

/// The target `native`.
CpuTarget describeHostCpu();

/// Describes `native`, `avx2`, `avx512`, `neon`, or any x86-64 or AArch64 CPU
/// that LLVM knows.
std::optional<CpuTarget> lookupCpuTarget(llvm::StringRef name);

/// The CPU that the modules around `op` name. Emits an error if they name none.
mlir::FailureOr<CpuTarget> getCpuTarget(mlir::Operation *op);

} // namespace kiln

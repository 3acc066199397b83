// What the compiler needs of the thing that it compiles for. Code outside a
// target's folder asks this interface, and never which target it has.

#pragma once

#include "kiln/Runtime/Format.h"
#include "kiln/Target/Properties.h"
#include "kiln/Target/Resources.h"
#include "kiln/Target/SearchSpace.h"
#include "kiln/Target/Stage.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/PassManager.h"

#include <any>
#include <map>
#include <string>
#include <vector>

namespace kiln {

/// A target as data.
struct TargetInfo {
  /// What `--target` calls it. Unlike "native", it means the same anywhere.
  std::string name;
  /// What tuning records call it.
  std::string processor;
  /// All that the code depends on besides the module, for the cache's key.
  std::string fingerprint;
  /// Equal for two targets if the same devices run both. A file keeps one.
  std::string requirements;
  /// A file offers its targets from the greatest rank down. The first number is
  /// 0 for a CPU and 1 for an accelerator.
  std::vector<int64_t> rank;
  /// What `print` can write, as `--emit` names it.
  std::vector<std::string> forms;
  /// The device that runs its code with no special hardware, if any does.
  std::string hostDevice;
  TargetProperties properties;
  /// What its own passes read, such as a `CpuTarget`.
  std::any description;
};

/// The kernels of a model, as they go into a file.
struct TargetCode {
  struct Blob {
    /// The artifact writer fills in its place.
    runtime::Code header;
    std::string bytes;
  };
  /// As in `runtime::Variant::code`.
  std::vector<Blob> blobs;
  /// In any order. Empty if a launch needs no more than a kernel's name.
  std::vector<runtime::KernelInfo> kernels = {};
};

/// How a contraction's schedule changes its work, once its weights are laid
/// out.
struct ScheduledWork {
  /// The products that it computes, if those are not the model's.
  std::optional<Dim> products = std::nullopt;
  /// Arguments that are no longer read, and those that are read in their place.
  SmallVector<Value> replaced = {}, replacements = {};
};

/// What a kernel does, by kinds of work that each take a time of their own.
/// Only the target knows what the kinds mean; a calibration finds their times.
using Costs = std::map<std::string, double>;

class Target {
public:
  explicit Target(TargetInfo info) : info(std::move(info)) {}
  virtual ~Target() = default;

  const TargetInfo info;

  /// Adds the target's passes for `stage`, which follow those that all targets
  /// share. `schedule`, `tile`, `loops` and `llvm` have only the target's.
  virtual void buildStage(OpPassManager &manager, Stage stage) const = 0;
  /// The same for `-O0`.
  virtual void buildPlainStage(OpPassManager &manager, Stage stage) const = 0;

  /// What the tuner may try in a module that has been through `linalg`.
  virtual SearchSpaces listSearchSpaces(ModuleOp module) const { return {}; }

  /// For kiln-count-work, which asks about each contraction.
  virtual ScheduledWork getScheduledWork(func::FuncOp kernel) const {
    return {};
  }

  /// For `kiln.estimate`, of a kernel that has just been scheduled. None if the
  /// target has no cost model.
  virtual std::optional<Costs> countCosts(func::FuncOp kernel) const {
    return std::nullopt;
  }

  // These two take `module @kernels` after the last stage, and report their
  // errors as diagnostics.

  /// `form` is one of `info.forms`.
  virtual LogicalResult print(ModuleOp kernels, StringRef form,
                              raw_ostream &os) const = 0;
  virtual FailureOr<TargetCode> generateCode(ModuleOp kernels) const = 0;

  /// Those of each kernel of `variant`, which was compiled for this target, by
  /// name. Empty if no tool on this machine can tell.
  virtual llvm::Expected<llvm::StringMap<KernelResources>>
  findResources(const runtime::Artifact &artifact,
                const runtime::Variant &variant) const {
    return llvm::StringMap<KernelResources>();
  }
};

} // namespace kiln

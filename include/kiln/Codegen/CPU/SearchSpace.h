// The schedules that a kernel could have, as steps away from one that it has.

#pragma once

#include "kiln/Dialect/Ops.h"
#include "kiln/Dialect/Schedule.h"
#include "kiln/Target/CpuTarget.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/Error.h"

#include <string>
#include <vector>

namespace kiln::cpu {

/// Valid while its kernel has no schedule of its own.
class SearchSpace {
public:
  /// One for each kernel that the cost model is to schedule. Those with a
  /// hand-written schedule have none.
  static std::vector<SearchSpace> list(ModuleOp module,
                                       const CpuTarget &target);

  func::FuncOp getKernel() const { return kernel; }
  /// In program order.
  ArrayRef<LaunchOp> getLaunches() const { return launches; }
  /// The cost model's choice.
  ScheduleAttr getDefault() const { return initial; }

  /// Equal for two spaces only if a schedule means the same in both, and they
  /// have the same default.
  std::string getKey() const;

  /// Reads a schedule; the error is the reason that it is not in this space.
  llvm::Expected<ScheduleAttr> parse(StringRef text) const;

  /// The one spelling that `getNeighbours` has for a schedule's code.
  ScheduleAttr simplify(ScheduleAttr schedule) const;

  /// The legal schedules that one decision sets apart from `schedule`, from the
  /// most promising.
  SmallVector<ScheduleAttr> getNeighbours(ScheduleAttr schedule) const;

private:
  SearchSpace(func::FuncOp kernel, ArrayRef<LaunchOp> launches,
              const CpuTarget &target, ScheduleAttr initial);

  bool isLegal(ScheduleAttr schedule) const;

  func::FuncOp kernel;
  SmallVector<LaunchOp> launches;
  CpuTarget target;
  ScheduleAttr initial;
  bool allowsWinograd = false;
};

} // namespace kiln::cpu

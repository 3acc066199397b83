// The targets that a compile can name. A registry is a value, and reaches the
// passes through their MLIR context.

#pragma once

#include "kiln/Target/Target.h"

#include "llvm/Support/Error.h"

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace kiln {

/// Targets that share their passes, such as all CPUs.
struct TargetFamily {
  /// `kiln-opt` gets the pipeline `kiln-NAME-pipeline`.
  std::string name;
  /// The names that messages offer. `create` may know more.
  std::vector<std::string> targets;
  /// Null for a name that is not of this family.
  std::function<std::unique_ptr<Target>(llvm::StringRef name)> create;
  /// What the family's IR may hold besides the dialects of all targets.
  void (*registerDialects)(mlir::DialectRegistry &) = nullptr;
  /// Makes the family's passes known to `kiln-opt`.
  void (*registerPasses)() = nullptr;
};

class TargetRegistry {
public:
  void add(TargetFamily family) { families.push_back(std::move(family)); }
  llvm::ArrayRef<TargetFamily> getFamilies() const { return families; }

  /// Asks the families in the order in which they were added.
  llvm::Expected<std::unique_ptr<Target>> create(llvm::StringRef name) const;

  /// Adds the families' dialects, and lets `findTarget` use a copy of this
  /// registry in any context that is given `dialects`.
  void attachTo(mlir::DialectRegistry &dialects) const;

private:
  std::vector<TargetFamily> families;
};

/// The target that the modules around `op` name. Emits an error and returns
/// null if it is unknown.
std::unique_ptr<Target> findTarget(mlir::Operation *op);

} // namespace kiln

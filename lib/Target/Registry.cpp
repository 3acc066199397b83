// Finds a target by its name, or by the module that names it.

#include "kiln/Target/Registry.h"
#include "kiln/Target/CpuTarget.h"

#include "mlir/IR/BuiltinDialect.h"
#include "mlir/IR/DialectInterface.h"
#include "llvm/ADT/StringExtras.h"

namespace kiln {
using namespace mlir;

llvm::Expected<std::unique_ptr<Target>>
TargetRegistry::create(StringRef name) const {
  SmallVector<StringRef> known;
  for (const TargetFamily &family : families) {
    if (std::unique_ptr<Target> target = family.create(name))
      return target;
    llvm::append_range(known, family.targets);
  }
  return llvm::createStringError("unknown target '" + name + "'; use " +
                                 llvm::join(known, ", ") +
                                 " or LLVM's name for a CPU");
}

namespace {
/// An interface of the builtin dialect is MLIR's place for a context's data.
struct KnownTargets : DialectInterface::Base<KnownTargets> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(KnownTargets)

  KnownTargets(Dialect *dialect, TargetRegistry targets)
      : Base(dialect), targets(std::move(targets)) {}

  TargetRegistry targets;
};

struct AttachTargets : DialectExtension<AttachTargets, BuiltinDialect> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(AttachTargets)

  explicit AttachTargets(TargetRegistry targets)
      : targets(std::move(targets)) {}

  void apply(MLIRContext *, BuiltinDialect *dialect) const override {
    dialect->addInterface<KnownTargets>(targets);
  }

  TargetRegistry targets;
};
} // namespace

void TargetRegistry::attachTo(DialectRegistry &dialects) const {
  for (const TargetFamily &family : families)
    if (family.registerDialects)
      family.registerDialects(dialects);
  dialects.addExtension(TypeID::get<AttachTargets>(),
                        std::make_unique<AttachTargets>(*this));
}

std::unique_ptr<Target> findTarget(Operation *op) {
  auto *known = op->getContext()
                    ->getLoadedDialect<BuiltinDialect>()
                    ->getRegisteredInterface<KnownTargets>();
  if (!known) {
    emitError(op->getLoc(), "the MLIR context has no registry of targets");
    return nullptr;
  }
  std::unique_ptr<Target> target;
  if (llvm::Error error =
          known->targets.create(getTargetName(op)).moveInto(target))
    emitError(op->getLoc(), llvm::toString(std::move(error)));
  return target;
}

} // namespace kiln

// Collects target families, also from plug-ins, and finds a target by its name
// or by the module that names it.

#include "kiln/Target/Registry.h"

#include "mlir/IR/BuiltinDialect.h"
#include "mlir/IR/DialectInterface.h"
#include "llvm/ADT/StringExtras.h"

#include <dlfcn.h>

namespace kiln {

std::string joinAlternatives(ArrayRef<std::string> names) {
  if (names.size() < 2)
    return llvm::join(names, "");
  return llvm::join(names.drop_back(), ", ") + " or " + names.back();
}

llvm::Error TargetRegistry::add(TargetFamily family) {
  if (family.name.empty() || family.targets.empty() || !family.create)
    return llvm::createStringError("a family of targets needs a name, a "
                                   "target, and a function that creates it");
  for (const TargetFamily &other : families) {
    if (other.name == family.name)
      return llvm::createStringError("there already is a family of targets "
                                     "named '" +
                                     family.name + "'");
    for (const std::string &name : family.targets)
      if (other.create(name))
        return llvm::createStringError("there already is a target named '" +
                                       name + "'");
  }
  families.push_back(std::move(family));
  return llvm::Error::success();
}

/// A plug-in takes Kiln's code from the compiler that loads it, or there would
/// be two of each op. Python keeps the symbols of its modules private.
static void exportCompiler() {
  Dl_info compiler;
  if (dladdr(reinterpret_cast<void *>(&exportCompiler), &compiler))
    dlopen(compiler.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
}

llvm::Error TargetRegistry::addPlugin(StringRef path) {
  auto refuse = [&](const Twine &reason) {
    return llvm::createStringError(path + ": " + reason);
  };
  exportCompiler();
  // dlopen would look for a bare name among the system's libraries.
  std::string file = ((path.contains('/') ? "" : "./") + path).str();
  void *library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library)
    return refuse(Twine("cannot load the plug-in: ") + dlerror());
  const auto *plugin =
      static_cast<const TargetPlugin *>(dlsym(library, "kilnTargetPlugin"));
  if (plugin && plugin->version != kTargetInterfaceVersion)
    return refuse("the plug-in was built for another version of Kiln; build "
                  "it again");
  if (!plugin || !plugin->getFamily)
    return refuse("it is no target plug-in, as it exports no kilnTargetPlugin");
  TargetFamily family = plugin->getFamily();
  for (const TargetFamily &other : families)
    if (other.create == family.create)
      return llvm::Error::success();
  if (llvm::Error error = add(std::move(family)))
    return refuse(llvm::toString(std::move(error)));
  return llvm::Error::success();
}

llvm::Expected<std::unique_ptr<Target>>
TargetRegistry::create(StringRef name) const {
  std::vector<std::string> known;
  for (const TargetFamily &family : families) {
    if (std::unique_ptr<Target> target = family.create(name))
      return target;
    llvm::append_range(known, family.targets);
    if (!family.otherTargets.empty())
      known.push_back(family.otherTargets);
  }
  return llvm::createStringError("unknown target '" + name + "'; " +
                                 (known.empty()
                                      ? "none is registered"
                                      : "use " + joinAlternatives(known)));
}

std::vector<std::string> TargetRegistry::listNames(
    function_ref<bool(const TargetInfo &)> isWanted) const {
  std::vector<std::string> names;
  for (const TargetFamily &family : families)
    for (const std::string &name : family.targets)
      if (auto target = family.create(name); target && isWanted(target->info))
        names.push_back(name);
  return names;
}

//===----------------------------------------------------------------------===//
// In a context
//===----------------------------------------------------------------------===//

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

const TargetRegistry &TargetRegistry::get(MLIRContext *context) {
  static const TargetRegistry none;
  auto *known = context->getLoadedDialect<BuiltinDialect>()
                    ->getRegisteredInterface<KnownTargets>();
  return known ? known->targets : none;
}

StringRef getTargetName(Operation *op) {
  for (; op; op = op->getParentOp())
    if (auto name = op->getAttrOfType<StringAttr>(kTargetAttr))
      return name.getValue();
  return "native";
}

std::unique_ptr<Target> TargetRegistry::createFor(Operation *op) const {
  std::unique_ptr<Target> target;
  if (llvm::Error error = create(getTargetName(op)).moveInto(target))
    emitError(op->getLoc(), llvm::toString(std::move(error)));
  return target;
}

FailureOr<TargetProperties> getTargetProperties(Operation *op) {
  std::unique_ptr<Target> target =
      TargetRegistry::get(op->getContext()).createFor(op);
  if (!target)
    return failure();
  return target->info.properties;
}

} // namespace kiln

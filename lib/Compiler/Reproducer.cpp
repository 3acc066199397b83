// Keeps a copy of the module, without its weights, as each pass begins.
// MLIR's own reproducers hold every weight, or else do not verify.

#include "Reproducer.h"

#include "mlir/IR/AsmState.h"
#include "mlir/IR/AttrTypeSubElements.h"
#include "mlir/IR/Builders.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassInstrumentation.h"
#include "llvm/Support/FileSystem.h"

namespace kiln {
using namespace mlir;

/// Smaller constants are kept, as they may be indices or part of a formula.
constexpr int64_t kMaxKeptElements = 64;

/// Replaces each weight with one value that no rewrite treats specially, or for
/// integers with one that is a valid index.
static void elideWeights(ModuleOp module) {
  AttrTypeReplacer replacer;
  replacer.addReplacement([](ElementsAttr value) -> Attribute {
    ShapedType type = value.getShapedType();
    if (!isa<DenseResourceElementsAttr>(value) &&
        (value.isSplat() || value.size() <= kMaxKeptElements ||
         !isa<TensorType>(type)))
      return value;
    Type element = type.getElementType();
    if (isa<FloatType>(element))
      return DenseElementsAttr::get(type, FloatAttr::get(element, 0.375));
    return Builder(type.getContext()).getZeroAttr(type);
  });
  replacer.recursivelyReplaceElementsIn(module);
}

class Reproducer::Watcher : public PassInstrumentation {
public:
  explicit Watcher(Reproducer &reproducer) : reproducer(reproducer) {}

  void runBeforePass(Pass *pass, Operation *op) override {
    // What has no argument only runs other passes or records the stage.
    if (pass->getArgument().empty())
      return;
    std::string pipeline;
    llvm::raw_string_ostream os(pipeline);
    pass->printAsTextualPipeline(os);
    Operation *root = op;
    for (; op; op = op->getParentOp()) {
      pipeline = (op->getName().getStringRef() + "(" + pipeline + ")").str();
      root = op;
    }
    reproducer.enter(("pass '" + pass->getArgument() + "'").str(),
                     cast<ModuleOp>(root));
    reproducer.pipeline = std::move(pipeline);
  }

private:
  Reproducer &reproducer;
};

void Reproducer::watch(PassManager &manager) {
  manager.addInstrumentation(std::make_unique<Watcher>(*this));
}

void Reproducer::enter(StringRef step, ModuleOp module) {
  culprit = step;
  pipeline.clear();
  input = module.clone();
  elideWeights(*input);
}

std::string Reproducer::save() {
  if (!input)
    return "";
  int fd = -1;
  SmallString<128> path;
  if (std::error_code error = llvm::sys::fs::createTemporaryFile(
          "kiln-reproducer", "mlir", fd, path))
    return "No reproducer could be written: " + error.message();

  AsmState state(*input, OpPrintingFlags().enableDebugInfo());
  if (!pipeline.empty())
    state.attachResourcePrinter("mlir_reproducer",
                                [&](Operation *, AsmResourceBuilder &builder) {
                                  builder.buildString("pipeline", pipeline);
                                  builder.buildBool("disable_threading", true);
                                  builder.buildBool("verify_each", true);
                                });
  llvm::raw_fd_ostream os(fd, /*shouldClose=*/true);
  input->getOperation()->print(os, state);
  os.close();
  std::error_code error = os.error();
  os.clear_error();
  if (error)
    return "No reproducer could be written: " + error.message();
  return ("This repeats it without the model's weights: " +
          Twine(pipeline.empty() ? "kiln compile -o /dev/null "
                                 : "kiln-opt --run-reproducer ") +
          path)
      .str();
}

} // namespace kiln

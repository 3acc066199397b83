// A pass that lives outside Kiln: it switches every GELU of f32 to the tanh
// form.

#include <kiln/Dialect/Ops.h>

#include <mlir/Pass/Pass.h>
#include <mlir/Pass/PassRegistry.h>
#include <mlir/Tools/Plugins/PassPlugin.h>

using namespace mlir;

namespace {
struct ApproximateGelu : PassWrapper<ApproximateGelu, OperationPass<>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(ApproximateGelu)

  StringRef getArgument() const override { return "approximate-gelu"; }
  StringRef getDescription() const override { return "Uses tanh for GELU"; }

  void runOnOperation() override {
    getOperation()->walk([](kiln::GeluOp gelu) {
      if (gelu.getType().getElementType().isF32())
        gelu.setApproximate(true);
    });
  }
};
} // namespace

extern "C" PassPluginLibraryInfo mlirGetPassPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "ApproximateGelu", "1",
          [] { PassRegistration<ApproximateGelu>(); }};
}

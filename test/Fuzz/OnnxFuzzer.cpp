// Whatever the bytes, the importer gives a valid module or says what is wrong.

#include "Harness.h"
#include "kiln/Import/Onnx.h"

#include "mlir/IR/Diagnostics.h"
#include "mlir/IR/Verifier.h"
#include "llvm/ADT/StringExtras.h"

#include <optional>

using namespace mlir;

/// Loading the dialects takes far longer than most imports, so a context serves
/// many. It never frees an attribute, so it must not serve them all.
static MLIRContext &getContext() {
  constexpr int kUses = 200;
  static std::optional<MLIRContext> context;
  static int uses = 0;
  if (uses++ % kUses == 0)
    context.emplace(MLIRContext::Threading::DISABLED);
  return *context;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  MLIRContext &context = getContext();
  auto file = llvm::MemoryBuffer::getMemBuffer(
      llvm::toStringRef({data, size}), "", /*RequiresNullTerminator=*/false);
  OwningOpRef<ModuleOp> module;
  int errors = 0;
  {
    ScopedDiagnosticHandler counter(&context, [&](Diagnostic &) { ++errors; });
    module = kiln::importOnnx(std::move(file), &context);
  }
  EXPECT(errors == (module ? 0 : 1));
  EXPECT(!module || succeeded(verify(*module)));
  return 0;
}

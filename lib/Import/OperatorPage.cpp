// Prints the page that lists the supported ONNX operators, from their table.

#include "Operators.h"

#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/raw_ostream.h"

using namespace kiln::onnx;

constexpr const char *kIntroduction = R"(# ONNX operators

<!-- Generated: build/bin/kiln-onnx-ops > docs/onnx-ops.md -->

Kiln imports opsets {0} to {1}, each operator by the rules of the model's own opset. A node with an operator,
attribute, input or output that is not supported is refused, and one compile lists all such nodes.
[ONNX models](onnx.md) describes types, shapes and external weights.
)";

int main() {
  llvm::outs() << llvm::formatv(kIntroduction, kOldestOpset, kNewestOpset);
  for (const Family &family : getFamilies()) {
    llvm::outs() << "\n## " << family.title
                 << "\n\n| Operator | From opset | Notes |\n|---|---|---|\n";
    for (const Operator &entry : family.operators)
      llvm::outs() << llvm::formatv("| {0} | {1} | {2} |\n", entry.name,
                                    entry.since, entry.limits);
  }
}

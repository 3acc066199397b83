// Compares a model's outputs with a reference, and finds the first node that
// differs.

#pragma once

#include "kiln/Session/Session.h"
#include "kiln/Session/Tolerance.h"

#include "llvm/Support/Error.h"
#include "llvm/Support/JSON.h"

namespace kiln::tools {

/// Outputs that come from outside Kiln.
struct Reference {
  /// What messages call it.
  std::string name;
  /// By name. That of a model's only output may have none.
  std::vector<Tensor> tensors;
  /// Whether the user could add the model's intermediate tensors.
  bool canBeExtended = true;
};

struct Comparison {
  std::string tensor;
  bool matches;
  double largestError;
  /// What was found, to follow the tensor's name.
  std::string text;
};

struct CheckReport {
  bool matches() const { return mismatch.empty(); }
  /// Prints a line for each output.
  void print(llvm::raw_ostream &os) const;
  llvm::json::Object getJson() const;

  std::vector<Comparison> outputs;
  std::optional<std::string> firstNode;
  /// Which output differs and from which node on, or empty if none does.
  std::string mismatch;
};

/// Without a `reference`, `-O0` is one, so the model is not an artifact. A
/// mismatch is no error.
llvm::Expected<CheckReport> check(const SessionOptions &options,
                                  std::optional<Reference> reference,
                                  const ToleranceOptions &tolerance);

} // namespace kiln::tools

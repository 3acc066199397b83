// Tags the errors that are Kiln's fault and not the model's. For one of these,
// the compiler finds the pass behind it, saves a reproducer and asks for a
// report. Any other error reaches the user as it is worded.

#pragma once

#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/Diagnostics.h"

#include <thread>

namespace kiln {

inline mlir::Attribute getInternalTag(mlir::Diagnostic &diagnostic) {
  return mlir::StringAttr::get(diagnostic.getLocation().getContext(),
                               "kiln.internal");
}

inline void tagAsInternal(mlir::Diagnostic &diagnostic) {
  diagnostic.getMetadata().emplace_back(getInternalTag(diagnostic));
}

inline bool isInternal(mlir::Diagnostic &diagnostic) {
  using Argument = mlir::DiagnosticArgument;
  return llvm::any_of(diagnostic.getMetadata(), [&](const Argument &tag) {
    return tag.getKind() == Argument::DiagnosticArgumentKind::Attribute &&
           tag.getAsAttribute() == getInternalTag(diagnostic);
  });
}

inline mlir::InFlightDiagnostic emitInternalError(mlir::Location loc) {
  mlir::InFlightDiagnostic error = mlir::emitError(loc);
  tagAsInternal(*error.getUnderlyingDiagnostic());
  return error;
}

/// Tags each error that this thread emits while it lives. It goes around MLIR's
/// verifiers, conversions and translations, which only a faulty pass sets off.
class InternalErrorScope {
public:
  explicit InternalErrorScope(mlir::MLIRContext *context)
      : handler(context, [owner = std::this_thread::get_id()](
                             mlir::Diagnostic &diagnostic) {
          if (std::this_thread::get_id() == owner)
            tagAsInternal(diagnostic);
          // The next handler reports it.
          return mlir::failure();
        }) {}

private:
  mlir::ScopedDiagnosticHandler handler;
};

} // namespace kiln

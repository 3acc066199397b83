// Inlines the function that a user has written for an operator.

#pragma once

#include "kiln/Composite/Tensor.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kiln::composite {

/// On a private function: the operator whose `composite.call` ops it serves.
constexpr llvm::StringLiteral kDefinesAttr = "defines";
/// On a function: the values of the string arguments that it is written for.
constexpr llvm::StringLiteral kExpectsAttr = "expects";

/// An input or attribute of an operator.
struct Argument {
  std::string name;
  /// Null for a string, which is `text`.
  Tensor value;
  StringRef text = {};
  /// Otherwise only a parameter of its name can take it.
  bool isPositional = false;
  /// A number or a list of them, which adapts to its parameter's element type.
  bool isNumber = false;
  /// The function need not take it.
  bool isDefault = false;
};

/// The results of the first of `functions` that `arguments` fit, whose ops are
/// copied to the insertion point. The functions must have passed through
/// `kiln-normalize`, unless the copy will.
///
/// A parameter takes the argument that its `kiln.name` names, or else the next
/// positional one.
SmallVector<Tensor> inlineCall(GraphBuilder &b,
                               ArrayRef<func::FuncOp> functions,
                               ArrayRef<Argument> arguments);

class CallOp;
SmallVector<Tensor> inlineCall(GraphBuilder &b, CallOp call);

} // namespace kiln::composite

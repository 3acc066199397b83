// The composite dialect, and what its ops share.

#ifndef KILN_COMPOSITE_BASE_TD
#define KILN_COMPOSITE_BASE_TD

include "kiln/Dialect/Base.td"

def Composite_Dialect : Dialect {
  let name = "composite";
  let cppNamespace = "::kiln::composite";
  let summary = "Operators that are made of kiln ops";
  let description = [{
    Each op stands for a decomposition that the front ends share, and
    `kiln-decompose` replaces it by kiln ops at the start of a compile. Its
    result types may leave any size dynamic; the decomposition checks them, and
    the operands.
  }];
}

def Composite_DecomposableOpInterface : OpInterface<"DecomposableOpInterface"> {
  let cppNamespace = "::kiln::composite";
  let methods = [
    InterfaceMethod<"Builds the results from kiln ops, or has `b` fail.",
      "::llvm::SmallVector<::kiln::composite::Tensor>", "decompose",
      (ins "::kiln::composite::GraphBuilder &":$b)>
  ];
}

// A string that is one of `choices`.
class Composite_Choice<list<string> choices> : StringBasedAttr<
    Or<!foreach(choice, choices, CPred<
        "::llvm::isa<::mlir::StringAttr>($_self) && "
        "::llvm::cast<::mlir::StringAttr>($_self) == \"" # choice # "\"">)>,
    "one of " # !interleave(choices, ", ")>;

// `decomposition` is the body of `decompose`. It only hands the op's operands
// and attributes to the function that the ONNX importer calls too.
class Composite_Op<string mnemonic, list<Trait> traits = []>
    : Op<Composite_Dialect, mnemonic, !listconcat(
          [Pure, DeclareOpInterfaceMethods<Composite_DecomposableOpInterface>],
          traits)> {
  let results = (outs Kiln_Tensor:$result);

  code signature = " attr-dict `:` functional-type(operands, results)";
  let assemblyFormat = "operands" # signature;

  code decomposition = ?;
  let extraClassDefinition =
      "SmallVector<Tensor> $cppClass::decompose(GraphBuilder &b) {" #
      decomposition # "}";
}

#endif // KILN_COMPOSITE_BASE_TD

// The call of an operator that the user defines.

include "kiln/Composite/Base.td"

def Composite_CallOp : Composite_Op<"call"> {
  let summary = "An operator that a function of the user's computes";
  let description = [{
    Inlines the first function whose `defines` attribute is `callee`, and whose
    parameters fit. `--operator` adds such functions to the module.

    `names` has a name for each input, and the last `keywords` inputs can be
    taken only by name. `strings` holds the arguments that are text. `numbers`
    names the inputs that adapt to a parameter's element type, and `defaults`
    the arguments that a function may ignore.

    ```mlir
    %y = composite.call "mylib::mish"(%x) : (tensor<?x8xf32>) -> tensor<?x8xf32>
    ```
  }];
  let arguments = (ins
    StrAttr:$callee, Variadic<Kiln_Tensor>:$inputs,
    OptionalAttr<StrArrayAttr>:$names,
    DefaultValuedAttr<I64Attr, "0">:$keywords,
    OptionalAttr<DictionaryAttr>:$strings,
    OptionalAttr<StrArrayAttr>:$numbers,
    OptionalAttr<StrArrayAttr>:$defaults);
  let results = (outs Variadic<Kiln_Tensor>:$outputs);
  let assemblyFormat = "$callee `` `(` $inputs `)`" # signature;
  let decomposition = "return inlineCall(b, *this);";
}

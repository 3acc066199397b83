// Random numbers.

include "kiln/Composite/Base.td"

def Composite_Key : 0DTensorOf<[UI64]>;

def Composite_RandomKeyOp : Op<Composite_Dialect, "random_key"> {
  let summary = "A key that no other node, run or iteration of a loop has";
  let description = [{
    `kiln-derive-keys` computes it from the model's seed. With `seed`, it
    depends on that in place of the model's seed and the node. Use each key for
    one draw.

    ```mlir
    %key = composite.random_key : () -> tensor<ui64>
    ```
  }];
  let arguments = (ins OptionalAttr<I64Attr>:$seed);
  let results = (outs Composite_Key:$result);
  let assemblyFormat = "attr-dict `:` functional-type(operands, results)";
}

// A draw of the result's type, whose dynamic sizes are operands.
class Composite_DrawOp<string mnemonic, dag attributes = (ins)>
    : Composite_Op<mnemonic> {
  let arguments =
      !con((ins Composite_Key:$key, Variadic<Index>:$sizes), attributes);
}

def Composite_RandomBitsOp : Composite_DrawOp<"random_bits"> {
  let summary = "64 random bits for each element";
  let description = [{
    Element `i`, in row-major order, is Threefry-2x32-20 of the counter `i`. The
    low half of the key, the counter and the result is the first word of each.
    `sizes` are the result's dynamic sizes.

    ```mlir
    %bits = composite.random_bits %key, %n : (tensor<ui64>, index) -> tensor<?x8xui64>
    ```
  }];
  let decomposition = [{
    return {randomBits({b, getKey()}, getDrawShape(b, getType(), getSizes()))};
  }];
}

def Composite_RandomUniformOp : Composite_DrawOp<"random_uniform", (ins
    DefaultValuedAttr<F64Attr, "0.0">:$low, DefaultValuedAttr<F64Attr, "1.0">:$high)> {
  let summary = "Uniform floats from `low` up to, but never reaching, `high`";
  let description = [{
    ```mlir
    %u = composite.random_uniform %key, %n {low = -1.0} : (tensor<ui64>, index) -> tensor<?x8xf32>
    ```
  }];
  let decomposition = [{
    return {randomUniform({b, getKey()}, getDrawShape(b, getType(), getSizes()),
                          getType().getElementType(), getLow().convertToDouble(),
                          getHigh().convertToDouble())};
  }];
}

def Composite_RandomNormalOp : Composite_DrawOp<"random_normal"> {
  let summary = "Normal floats, with mean 0 and deviation 1";
  let description = [{
    ```mlir
    %z = composite.random_normal %key : (tensor<ui64>) -> tensor<4x8xf32>
    ```
  }];
  let decomposition = [{
    return {randomNormal({b, getKey()}, getDrawShape(b, getType(), getSizes()),
                         getType().getElementType())};
  }];
}

def Composite_MultinomialOp : Composite_Op<"multinomial"> {
  let summary = "Positions in each row, drawn in proportion to its weights";
  let description = [{
    A weight that is negative or not finite, or a row of zeros, is an error when
    the model runs. Without `replaces`, no position is drawn twice.

    ```mlir
    %tokens = composite.multinomial %key, %p, %count {replaces = true}
        : (tensor<ui64>, tensor<4x100xf32>, index) -> tensor<4x?xi64>
    ```
  }];
  let arguments = (ins Composite_Key:$key, Kiln_FloatTensor:$weights,
                       Index:$count, BoolAttr:$replaces);
  let decomposition = [{
    return {multinomial({b, getKey()}, {b, getWeights()},
                        b.getIndex(getCount()), getReplaces())};
  }];
}

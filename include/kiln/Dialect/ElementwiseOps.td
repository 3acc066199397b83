// Ops that compute each element on its own.

include "kiln/Dialect/Base.td"

class Kiln_ArithmeticOp<string mnemonic, list<Trait> traits = []>
    : Kiln_TensorOp<mnemonic, !listconcat([Kiln_Pointwise], traits)> {
  let shapeFunction = [{
    FailureOr<SymbolicType> $cppClass::inferType(Adaptor op,
                                                 ShapeContext &context) {
      return detail::inferArithmetic(op.getOperands(), context);
    }
  }];
}

class Kiln_UnaryOp<string mnemonic, string brief, Type type = Kiln_FloatTensor>
    : Kiln_ArithmeticOp<mnemonic> {
  let summary = brief;
  let arguments = (ins type:$input);
  let assemblyFormat = "$input attr-dict `:` type($input)";
}

class Kiln_BinaryOp<string mnemonic, string brief, list<Trait> traits = [],
                    Type type = Kiln_NumberTensor>
    : Kiln_ArithmeticOp<mnemonic, traits> {
  let summary = brief;
  let arguments = (ins type:$lhs, type:$rhs);
  let assemblyFormat = "$lhs `,` $rhs" # signature;
}

def Kiln_NegOp : Kiln_UnaryOp<"neg", "Negation", Kiln_NumberTensor>;
def Kiln_AbsOp : Kiln_UnaryOp<"abs", "Absolute value", Kiln_NumberTensor>;
def Kiln_ReluOp
    : Kiln_UnaryOp<"relu", "max(x, 0); NaN stays NaN", Kiln_NumberTensor>;
def Kiln_ExpOp : Kiln_UnaryOp<"exp", "Natural exponential">;
def Kiln_LogOp : Kiln_UnaryOp<"log", "Natural logarithm">;
def Kiln_SqrtOp : Kiln_UnaryOp<"sqrt", "Square root">;
def Kiln_ErfOp : Kiln_UnaryOp<"erf", "Error function">;
def Kiln_TanhOp : Kiln_UnaryOp<"tanh", "Hyperbolic tangent">;
def Kiln_SigmoidOp : Kiln_UnaryOp<"sigmoid", "1 / (1 + exp(-x))">;

def Kiln_GeluOp : Kiln_UnaryOp<"gelu", "Gaussian error linear unit"> {
  let description = [{
    `x / 2 * (1 + erf(x / sqrt(2)))`, or with `approximate`,
    `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))`.
  }];
  let arguments = (ins Kiln_FloatTensor:$input, UnitAttr:$approximate);
}

def Kiln_MathOp : Kiln_UnaryOp<"math", "A less common function of one float"> {
  let description = [{
    One of `floor`, `ceil`, `round` (ties to even), `sin`, `cos`, `tan`, `asin`,
    `acos`, `atan`, `sinh`, `cosh`, `asinh`, `acosh`, `atanh`, `expm1` and
    `log1p`.

    ```mlir
    %y = kiln.math sin %x : tensor<?x64xf32>
    ```
  }];
  let arguments = (ins Kiln_MathKind:$kind, Kiln_FloatTensor:$input);
  let assemblyFormat = "$kind $input attr-dict `:` type($input)";
}

def Kiln_AddOp : Kiln_BinaryOp<"add", "Sum", [Commutative]>;
def Kiln_SubOp : Kiln_BinaryOp<"sub", "Difference">;
def Kiln_MulOp : Kiln_BinaryOp<"mul", "Product", [Commutative]>;
def Kiln_DivOp : Kiln_BinaryOp<"div", "Quotient"> {
  let description = "Integers round towards zero, and give 0 for a divisor of 0.";
}
def Kiln_RemOp : Kiln_BinaryOp<"rem", "Remainder with the dividend's sign"> {
  let description = "Integers give 0 for a divisor of 0.";
}
def Kiln_PowOp : Kiln_BinaryOp<"pow", "Power", [], Kiln_FloatTensor>;
def Kiln_MaxOp : Kiln_BinaryOp<"max", "Greater operand, or NaN if either is",
                               [Commutative]>;
def Kiln_MinOp : Kiln_BinaryOp<"min", "Lesser operand, or NaN if either is",
                               [Commutative]>;

def Kiln_BitwiseOp : Kiln_ArithmeticOp<"bitwise"> {
  let summary = "Logic on booleans, or on the bits of integers";
  let description = [{
    One of `and`, `or`, `xor`, `shl` and `shr`. `shr` keeps the sign of a signed
    integer. A shift by the width or more moves every bit out.
  }];
  let arguments = (ins Kiln_BitwiseKind:$kind, Kiln_BitsTensor:$lhs,
                       Kiln_BitsTensor:$rhs);
  let assemblyFormat = "$kind $lhs `,` $rhs" # signature;
}

def Kiln_CompareOp : Kiln_TensorOp<"compare", [Kiln_Pointwise]> {
  let summary = "Comparison";
  let description = [{
    One of `eq`, `ne`, `lt`, `le`, `gt` and `ge`. With a NaN operand only `ne`
    is true. False is less than true.
  }];
  let arguments = (ins Kiln_CompareKind:$kind, Kiln_Tensor:$lhs,
                       Kiln_Tensor:$rhs);
  let assemblyFormat = "$kind $lhs `,` $rhs" # signature;
}

def Kiln_SelectOp : Kiln_TensorOp<"select", [Kiln_Pointwise]> {
  let summary = "Choice between two operands";
  let arguments = (ins Kiln_BoolTensor:$condition, Kiln_Tensor:$on_true,
                       Kiln_Tensor:$on_false);
  let assemblyFormat = "$condition `,` $on_true `,` $on_false" # signature;
}

def Kiln_CastOp : Kiln_TensorOp<"cast", [Kiln_Pointwise]> {
  let summary = "Conversion to another element type";
  let description = [{
    A float becomes an integer by rounding towards zero and saturating, and NaN
    becomes 0. An integer wraps into a narrower one. Any value but zero is true.

    ```mlir
    %y = kiln.cast %x to f32 : (tensor<?xi64>) -> tensor<?xf32>
    ```
  }];
  let arguments = (ins Kiln_Tensor:$input, TypeAttr:$to);
  let assemblyFormat = "$input `to` $to" # signature;
}

def Kiln_BitcastOp : Kiln_TensorOp<"bitcast", [Kiln_Pointwise]> {
  let summary = "The same bits, as another element type of the same width";
  let description = [{
    ```mlir
    %bits = kiln.bitcast %x to ui32 : (tensor<?xf32>) -> tensor<?xui32>
    ```
  }];
  let arguments = (ins Kiln_NumberTensor:$input, TypeAttr:$to);
  let assemblyFormat = "$input `to` $to" # signature;
}

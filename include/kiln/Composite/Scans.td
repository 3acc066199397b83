// Running reductions that `kiln.scan` lacks.

include "kiln/Composite/Base.td"

def Composite_LogCumSumExpOp : Composite_Op<"log_cum_sum_exp"> {
  let summary = "log(cumsum(exp(x))) along one axis, without overflow";
  let description = [{
    ```mlir
    %y = composite.log_cum_sum_exp %x {axis = 1} : (tensor<4x?xf32>) -> tensor<4x?xf32>
    ```
  }];
  let arguments = (ins Kiln_FloatTensor:$input, I64Attr:$axis);
  let decomposition = "return {logCumSumExp({b, getInput()}, getAxis())};";
}

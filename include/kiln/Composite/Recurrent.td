// Recurrent layers.

include "kiln/Composite/Base.td"

def Composite_RecurrenceOp
    : Composite_Op<"recurrence", [AttrSizedOperandSegments]> {
  let summary = "One direction of one layer of an RNN, GRU or LSTM";
  let description = [{
    `input` is `[steps, batch, features]`, and `output` holds the hidden state
    of each step. `states` is the first hidden state, `[batch, hidden]`, and for
    an LSTM the first memory after it; `last` has their final values.

    `weight` and `recurrence` have a row for each unit of each gate. The gates of
    a GRU are reset, update and candidate, and it resets after the product.
    Those of an LSTM are input, forget, candidate and output, and `projection`,
    `[hidden, units]`, narrows its hidden state.

    ```mlir
    %y, %h = composite.recurrence %x, %w, %r from(%h0) input_bias %b {cell = "gru"}
        : (tensor<?x2x8xf32>, tensor<48x8xf32>, tensor<48x16xf32>, tensor<2x16xf32>, tensor<48xf32>)
        -> (tensor<?x2x16xf32>, tensor<2x16xf32>)
    ```
  }];
  let arguments = (ins
    Kiln_FloatTensor:$input, Kiln_FloatTensor:$weight,
    Kiln_FloatTensor:$recurrence, Variadic<Kiln_FloatTensor>:$states,
    Optional<Kiln_FloatTensor>:$input_bias,
    Optional<Kiln_FloatTensor>:$hidden_bias,
    Optional<Kiln_FloatTensor>:$projection,
    Composite_Choice<["tanh", "relu", "gru", "lstm"]>:$cell, UnitAttr:$reverse);
  let results = (outs Kiln_FloatTensor:$output, Variadic<Kiln_FloatTensor>:$last);
  let assemblyFormat = [{
    $input `,` $weight `,` $recurrence `from` `(` $states `)`
    (`input_bias` $input_bias^)? (`hidden_bias` $hidden_bias^)?
    (`projection` $projection^)?
  }] # signature;
  let decomposition = [{
    RecurrentLayer layer{getCell(), {b, getWeight()}, {b, getRecurrence()},
                         {b, getInputBias()}, {b, getHiddenBias()},
                         {b, getProjection()}, getReverse()};
    return layer.run({b, getInput()}, getStates());
  }];
}

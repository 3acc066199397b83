// Recurrent layers. The inputs of all steps are projected by one matrix
// product, and a loop over time applies a cell to each.

#pragma once

#include "kiln/Composite/Tensor.h"

#include <functional>

namespace kiln::composite {

/// An activation, or the product with a matrix of weights.
using Function = std::function<Tensor(Tensor)>;

/// Gives the next states, hidden state first, from a step's projected input
/// and the states before it. Each is a matrix with a row for each sequence.
using Cell = std::function<SmallVector<Tensor>(Tensor, ArrayRef<Tensor>)>;

/// Applies the op `Op`.
template <typename Op>
Tensor activate(Tensor x) {
  return x.apply<Op>();
}

/// The product with the transpose of `weight`.
Function multiplyByRows(Tensor weight);

struct RnnCell {
  /// The hidden state's share of the sum.
  Function recall;
  Function activation;

  SmallVector<Tensor> operator()(Tensor x, ArrayRef<Tensor> states) const;
};

struct GruCell {
  /// Where each gate stands in the weights.
  struct Order {
    int64_t reset = 0, update = 1;
  };

  /// [hidden, 3 * hidden], with the candidate last, and its bias or null.
  Tensor recurrence, bias;
  Order order = {};
  Function gate = activate<SigmoidOp>, candidate = activate<TanhOp>;
  /// Resets the hidden state before its product, which then has no bias.
  bool resetsFirst = false;

  SmallVector<Tensor> operator()(Tensor x, ArrayRef<Tensor> states) const;
};

struct LstmCell {
  /// Where each gate stands in the weights and the peepholes.
  struct Order {
    int64_t input = 0, forget = 1, candidate = 2, output = 3;
  };

  /// The hidden state's share of the gates.
  Function recall;
  /// The weights by which the gates see the memory, or null.
  Tensor peepholes;
  Order order = {};
  Function gate = activate<SigmoidOp>, candidate = activate<TanhOp>,
           output = activate<TanhOp>;
  /// Forgets as much as it takes in.
  bool isCoupled = false;
  /// Is applied to each hidden state, unless it is null.
  Function projection = {};

  SmallVector<Tensor> operator()(Tensor x, ArrayRef<Tensor> states) const;
};

/// One direction of one layer.
struct Recurrence {
  /// The input's share of the gates, and their bias or null.
  Function project;
  Tensor bias;
  Cell cell;
  /// The steps of each sequence as [batch, 1], or null if all are whole. Past
  /// its end a sequence keeps its states, and its outputs are zero.
  Tensor lengths;
  bool isReversed = false;
  bool givesOutputs = true;
  /// Shows the cell the last step's outputs for its hidden state, so zeros past
  /// a sequence's end. Only a cell that quantises the whole batch can tell.
  bool hidesEnded = false;

  /// For `x` of [steps, batch, features]: the last states, and then the hidden
  /// state of every step if it `givesOutputs`. After a failure, nothing.
  SmallVector<Tensor> run(Tensor x, ArrayRef<Tensor> initial) const;
};

/// `x`, widened, which must have exactly the sizes `shape`. Null stays null.
Tensor requireShape(Tensor x, ArrayRef<Dim> shape, StringRef name);

/// The operands of `composite.recurrence`.
struct RecurrentLayer {
  StringRef cell;
  Tensor weight, recurrence, inputBias, hiddenBias, projection;
  bool isReversed;

  /// The hidden state of every step, and then the last states.
  SmallVector<Tensor> run(Tensor x, ValueRange initial) const;
};

} // namespace kiln::composite

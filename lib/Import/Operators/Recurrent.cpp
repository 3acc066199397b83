// Imports RNN, GRU and LSTM. The inputs of all steps are projected by one
// matrix product, and a loop over time does the rest.

#include "Operators.h"
#include "kiln/Composite/ControlFlow.h"

#include "llvm/ADT/StringSwitch.h"

#include <functional>

namespace kiln::onnx {

using enum ShapeConstraint::Relation;
using Activation = std::function<Tensor(Tensor)>;

/// Makes a function from its name. `alpha` and `beta` give the next of the
/// node's parameters, or a default.
static Activation makeActivation(StringRef name,
                                 function_ref<double(double)> alpha,
                                 function_ref<double(double)> beta) {
  if (name == "affine")
    return [a = alpha(1), c = beta(0)](Tensor x) { return x * a + c; };
  if (name == "leakyrelu")
    return
        [a = alpha(0.01)](Tensor x) { return where(isLess(x, 0), x * a, x); };
  if (name == "thresholdedrelu")
    return [a = alpha(1)](Tensor x) { return where(isLess(a, x), x, 0); };
  if (name == "scaledtanh")
    return [a = alpha(1), c = beta(1)](Tensor x) {
      return a * (x * c).apply<TanhOp>();
    };
  if (name == "hardsigmoid")
    return [a = alpha(0.2), c = beta(0.5)](Tensor x) {
      return clamp(x * a + c, 0, 1);
    };
  if (name == "elu")
    return [a = alpha(1)](Tensor x) {
      return where(isLess(x, 0), a * math(MathKind::Expm1, x), x);
    };
  return llvm::StringSwitch<Activation>(name)
      .Case("relu", [](Tensor x) { return x.apply<ReluOp>(); })
      .Case("tanh", [](Tensor x) { return x.apply<TanhOp>(); })
      .Case("sigmoid", [](Tensor x) { return x.apply<SigmoidOp>(); })
      .Case("softsign", [](Tensor x) { return x / (1 + x.apply<AbsOp>()); })
      .Case("softplus",
            [](Tensor x) {
              return x.apply<ReluOp>() +
                     math(MathKind::Log1p, (-x.apply<AbsOp>()).apply<ExpOp>());
            })
      .Default(nullptr);
}

/// The activations of each direction in turn.
static SmallVector<Activation> readActivations(Node &node, GraphBuilder &b,
                                               ArrayRef<StringRef> defaults,
                                               int64_t directions) {
  SmallVector<StringRef> names = node.getStrings("activations");
  if (names.empty())
    for (int64_t i = 0; i < directions; ++i)
      llvm::append_range(names, defaults);
  // RNN's own default lists two, whatever the direction.
  if (defaults.size() == 1 && names.size() == 2)
    names.resize(directions);
  b.require(names.size() == defaults.size() * directions,
            "activations must have " + Twine(defaults.size()) +
                " entries for each direction");

  auto readParameters = [&](StringRef attribute) {
    SmallVector<float> values;
    if (node.has(attribute))
      values = node.getFloats(attribute);
    return [values, next = size_t{0}](double fallback) mutable {
      return next < values.size() ? values[next++] : fallback;
    };
  };
  auto alpha = readParameters("activation_alpha");
  auto beta = readParameters("activation_beta");
  return llvm::map_to_vector(names, [&](StringRef name) {
    Activation function = makeActivation(name.lower(), alpha, beta);
    b.require(function != nullptr,
              "activation \"" + name + "\" is not supported");
    return function;
  });
}

/// Input `index`, widened, with exactly the sizes `shape`; null if omitted.
static Tensor getShaped(Node &node, size_t index, StringRef name,
                        ArrayRef<Dim> shape) {
  Tensor x = node.getOptional(index);
  GraphBuilder &b = x.getBuilder();
  if (!x || !b.require(x.getRank() == std::ssize(shape),
                       name + " must be " + toString(shape)))
    return {b};
  for (auto [size, expected] : llvm::zip_equal(x.getShape(), shape))
    b.check(size, Equal, expected, name + " has size {0} where {1} is needed");
  return x.widen().reshape(shape);
}

namespace {
/// The parameters of one direction.
struct Cell {
  /// The gates' share of the last axis of `x`, from gate `first` on.
  Tensor getGates(Tensor x, int64_t first, int64_t count = 1) const {
    return x.slice(x.getRank() - 1, hidden * first, hidden * count);
  }
  Tensor activate(size_t which, Tensor x) const {
    return activations[which](clip ? clamp(x, -*clip, *clip) : x);
  }

  int64_t direction;
  Dim hidden;
  /// [hidden, gates * hidden]
  Tensor recurrence;
  /// The part of the bias that is not in the projected input.
  Tensor bias;
  ArrayRef<Activation> activations;
  std::optional<double> clip;
};

/// The next states, hidden state first, from a step's projected input.
using Step =
    function_ref<SmallVector<Tensor>(const Cell &, Tensor, ArrayRef<Tensor>)>;

class Recurrence {
public:
  Recurrence(Node &node, GraphBuilder &b, int64_t gates,
             ArrayRef<StringRef> defaultActivations)
      : node(node), b(b), x(node.getFloatInput(0)), lengths(b),
        elementType(x.getElementType()),
        direction(node.getChoice("direction",
                                 {"forward", "reverse", "bidirectional"})),
        directions(direction == "bidirectional" ? 2 : 1),
        isBatchFirst(node.getFlag("layout")),
        activations(readActivations(node, b, defaultActivations, directions)) {
    b.require(x.getRank() == 3, "X must have rank 3");
    // The weights have the better claim to a static size, which packing needs.
    x = getShaped(node, 0, "X",
                  {x.getDim(0), x.getDim(1), node.getInput(1).getDim(-1)});
    x = isBatchFirst ? x.moveAxis(0, 1) : x;
    steps = x.getDim(0);
    batch = x.getDim(1);
    b.noteDimensions(steps);
    hidden = node.has("hidden_size") ? Dim(node.getInt("hidden_size"))
                                     : node.getInput(2).getDim(-1);
    width = hidden * gates;
    if (node.has("clip"))
      clip = node.getFloat("clip");
    if (Tensor given = getShaped(node, 4, "sequence_lens", batch))
      setLengths(given.cast(b.ops.getI64Type()));
  }

  /// An input with `count` values for each hidden unit of each direction.
  Tensor getParameter(size_t index, StringRef name, int64_t count) {
    return getShaped(node, index, name, {directions, hidden * count});
  }

  /// The states are inputs 5 on and outputs 1 on. With `splitsBias`, the
  /// recurrence's bias is left for `step` to add.
  void run(ArrayRef<StringRef> stateNames, bool splitsBias, Step step) {
    Tensor weights = getShaped(node, 1, "W", {directions, width, x.getDim(2)});
    Tensor recurrence = getShaped(node, 2, "R", {directions, width, hidden});
    Tensor biases = getShaped(node, 3, "B", {directions, width * 2});
    SmallVector<Tensor> states;
    for (auto [i, name] : llvm::enumerate(stateNames))
      states.push_back(getInitialState(5 + i, name));

    SmallVector<SmallVector<Tensor>> outputs(states.size() + 1);
    size_t each = activations.size() / directions;
    for (int64_t d = 0; d < directions && !b.failed(); ++d) {
      Cell cell{d,
                hidden,
                recurrence.at(0, d).transpose({1, 0}),
                {b},
                ArrayRef(activations).slice(d * each, each),
                clip};
      Tensor projected =
          matmul(x.merge(0, 2), weights.at(0, d).transpose({1, 0}));
      if (biases) {
        Tensor first = biases.at(0, d).slice(0, 0, width);
        Tensor second = biases.at(0, d).slice(0, width, width);
        projected = projected + (splitsBias ? first : first + second);
        cell.bias = splitsBias ? second : cell.bias;
      }
      auto initial = llvm::map_to_vector(
          states, [&](Tensor state) { return state.at(0, d); });
      for (auto [parts, result] :
           llvm::zip(outputs, runDirection(cell, projected, initial, step)))
        parts.push_back(result);
    }
    if (!b.failed())
      setOutputs(outputs);
  }

private:
  void setLengths(Tensor given) {
    lengths = given.unsqueeze(1);
    b.check(b.readSize(given.reduce(ReduceKind::Max), "sequence_lens"), AtMost,
            steps, "sequence_lens holds {0}, but there are only {1} steps");
    b.check(0, AtMost,
            b.readSize(given.reduce(ReduceKind::Min), "sequence_lens"),
            "sequence_lens holds {1}");
  }

  Tensor getInitialState(size_t index, StringRef name) {
    Shape shape{directions, batch, hidden};
    if (!node.getOptional(index))
      return b.getScalar(x.getElementType(), 0).broadcast(shape);
    if (!isBatchFirst)
      return getShaped(node, index, name, shape);
    return getShaped(node, index, name, {batch, directions, hidden})
        .moveAxis(0, 1);
  }

  /// The last states, then the hidden state of every step if that is an output.
  SmallVector<Tensor> runDirection(const Cell &cell, Tensor projected,
                                   ArrayRef<Tensor> initial, Step step) {
    bool isReversed = cell.direction == 1 || direction == "reverse";
    auto body = [&](const Dim &number, ArrayRef<Tensor> states) {
      Dim time = isReversed ? steps - 1 - number : number;
      Iteration next{
          step(cell, projected.slice(0, time * batch, batch), states)};
      Tensor output = next.states[0];
      // Past its end a sequence keeps its states, so in reverse it starts late.
      if (lengths) {
        Tensor isLive = isLess(time, lengths);
        output = where(isLive, output, 0);
        for (auto [state, before] : llvm::zip_equal(next.states, states))
          state = where(isLive, state, before);
      }
      if (node.hasOutput(0))
        next.items.push_back(output);
      return next;
    };
    SmallVector<Tensor> results = buildLoop(b, steps, initial, body);
    for (auto [i, result] : llvm::enumerate(results)) {
      if (i == initial.size())
        result = isReversed ? reverse(result, 0) : result;
      else if (lengths)
        result = where(isEqual(lengths, 0), 0, result);
      result = result.unsqueeze(result.getRank() - 2);
    }
    return results;
  }

  /// Joins the directions of each result of `runDirection`.
  void setOutputs(ArrayRef<SmallVector<Tensor>> outputs) {
    for (auto [i, parts] : llvm::enumerate(outputs)) {
      if (parts.empty())
        continue;
      int64_t rank = parts[0].getRank();
      Tensor output = concat(parts, rank - 3).cast(elementType);
      node.setOutput(isBatchFirst ? output.moveAxis(rank - 2, 0) : output,
                     (i + 1) % outputs.size());
    }
  }

  Node &node;
  GraphBuilder &b;
  /// [steps, batch, features], and [batch, 1].
  Tensor x, lengths;
  Type elementType;
  StringRef direction;
  int64_t directions;
  bool isBatchFirst;
  SmallVector<Activation> activations;
  Dim steps, batch, hidden, width;
  std::optional<double> clip;
};
} // namespace

static void importRnn(Node &node, GraphBuilder &b) {
  auto step = [](const Cell &cell, Tensor x,
                 ArrayRef<Tensor> states) -> SmallVector<Tensor> {
    return {cell.activate(0, matmul(states[0], cell.recurrence) + x)};
  };
  Recurrence(node, b, /*gates=*/1, {"Tanh"})
      .run({"initial_h"}, /*splitsBias=*/false, step);
}

static void importGru(Node &node, GraphBuilder &b) {
  bool resetsLast = node.getFlag("linear_before_reset");
  auto step = [&](const Cell &cell, Tensor x,
                  ArrayRef<Tensor> states) -> SmallVector<Tensor> {
    Tensor h = states[0];
    Tensor recalled =
        matmul(h, cell.getGates(cell.recurrence, 0, resetsLast ? 3 : 2));
    if (cell.bias)
      recalled = recalled + cell.bias;
    auto getGate = [&](int64_t gate) {
      return cell.activate(0, cell.getGates(x, gate) +
                                  cell.getGates(recalled, gate));
    };
    Tensor update = getGate(0), reset = getGate(1);
    Tensor past = resetsLast
                      ? reset * cell.getGates(recalled, 2)
                      : matmul(reset * h, cell.getGates(cell.recurrence, 2));
    Tensor candidate = cell.activate(1, past + cell.getGates(x, 2));
    return {(1 - update) * candidate + update * h};
  };
  Recurrence(node, b, /*gates=*/3, {"Sigmoid", "Tanh"})
      .run({"initial_h"}, /*splitsBias=*/resetsLast, step);
}

static void importLstm(Node &node, GraphBuilder &b) {
  Recurrence lstm(node, b, /*gates=*/4, {"Sigmoid", "Tanh", "Tanh"});
  Tensor peepholes = lstm.getParameter(7, "P", 3);
  bool isCoupled = node.getFlag("input_forget");
  auto step = [&](const Cell &cell, Tensor x,
                  ArrayRef<Tensor> states) -> SmallVector<Tensor> {
    Tensor sums = matmul(states[0], cell.recurrence) + x;
    auto getGate = [&](int64_t gate, Tensor memory) {
      Tensor sum = cell.getGates(sums, gate);
      if (peepholes)
        sum =
            sum + cell.getGates(peepholes.at(0, cell.direction), gate) * memory;
      return cell.activate(0, sum);
    };
    Tensor input = getGate(0, states[1]);
    Tensor forget = isCoupled ? 1 - input : getGate(2, states[1]);
    Tensor memory =
        forget * states[1] + input * cell.activate(1, cell.getGates(sums, 3));
    return {getGate(1, memory) * cell.activations[2](memory), memory};
  };
  lstm.run({"initial_h", "initial_c"}, /*splitsBias=*/false, step);
}

Family getRecurrentOperators() {
  static constexpr Operator operators[] = {
      {"GRU", 7, importGru},
      {"LSTM", 7, importLstm},
      {"RNN", 7, importRnn},
  };
  return {"Recurrent layers", operators};
}

} // namespace kiln::onnx

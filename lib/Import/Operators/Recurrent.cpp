// Imports RNN, GRU and LSTM, and the LSTM that ONNX Runtime's tools quantise.

#include "kiln/Composite/Recurrent.h"
#include "Operators.h"

#include "llvm/ADT/StringSwitch.h"

namespace kiln::onnx {

using enum ShapeConstraint::Relation;

/// Makes a function from its name. `alpha` and `beta` give the next of the
/// node's parameters, or a default.
static Function makeActivation(StringRef name,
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
  return llvm::StringSwitch<Function>(name)
      .Case("relu", activate<ReluOp>)
      .Case("tanh", activate<TanhOp>)
      .Case("sigmoid", activate<SigmoidOp>)
      .Case("softsign", [](Tensor x) { return x / (1 + x.apply<AbsOp>()); })
      .Case("softplus",
            [](Tensor x) {
              return x.apply<ReluOp>() +
                     math(MathKind::Log1p, (-x.apply<AbsOp>()).apply<ExpOp>());
            })
      .Default(nullptr);
}

/// The activations of each direction in turn.
static SmallVector<Function> readActivations(Node &node, GraphBuilder &b,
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
    Function function = makeActivation(name.lower(), alpha, beta);
    b.require(function != nullptr,
              "activation \"" + name + "\" is not supported");
    return function;
  });
}

/// Input `index`, widened, with exactly the sizes `shape`; null if omitted.
static Tensor getShaped(Node &node, size_t index, StringRef name,
                        ArrayRef<Dim> shape) {
  return requireShape(node.getOptional(index), shape, name);
}

/// Reverses the first `lengths` steps of each sequence in [steps, batch, ...].
static Tensor reverseEach(Tensor x, Tensor lengths) {
  GraphBuilder &b = x.getBuilder();
  Tensor time = b.getIota(x.getDim(0)).unsqueeze(1), ends = lengths.flatten();
  Tensor source = where(isLess(time, ends), ends - 1 - time, time);
  return x.merge(0, 2).gather(source * x.getDim(1) + b.getIota(x.getDim(1)), 0);
}

namespace {
/// What the recurrent operators have in common.
class Layer {
public:
  /// Quantised weights have a column for each unit, and others a row.
  Layer(Node &node, GraphBuilder &b, int64_t gates,
        ArrayRef<StringRef> defaultActivations, bool isQuantized = false)
      : node(node), b(b), x(node.getFloatInput(0)), lengths(b),
        elementType(x.getElementType()),
        direction(node.getChoice("direction",
                                 {"forward", "reverse", "bidirectional"})),
        directions(direction == "bidirectional" ? 2 : 1),
        isBatchFirst(node.getFlag("layout")), isQuantized(isQuantized),
        activations(readActivations(node, b, defaultActivations, directions)) {
    b.require(x.getRank() == 3, "X must have rank 3");
    // The weights have the better claim to a static size, which packing needs.
    auto getDepth = [&](size_t index) {
      return node.getInput(index).getDim(isQuantized ? 1 : 2);
    };
    x = getShaped(node, 0, "X", {x.getDim(0), x.getDim(1), getDepth(1)});
    x = isBatchFirst ? x.moveAxis(0, 1) : x;
    batch = x.getDim(1);
    hidden =
        node.has("hidden_size") ? Dim(node.getInt("hidden_size")) : getDepth(2);
    width = hidden * gates;
    if (node.has("clip"))
      clip = node.getFloat("clip");
    if (Tensor given = getShaped(node, 4, "sequence_lens", batch))
      setLengths(given.cast(b.ops.getI64Type()));
  }

  /// Direction `d` of an input with `count` values for each hidden unit.
  Tensor getParameter(size_t index, StringRef name, int64_t count, int64_t d) {
    Tensor all = getShaped(node, index, name, {directions, hidden * count});
    return all ? all.at(0, d) : all;
  }

  /// The bias of the input's product (0) or the hidden state's (1), or null.
  Tensor getBias(int64_t d, int64_t which) {
    Tensor all = getShaped(node, 3, "B", {directions, width * 2});
    return all ? all.at(0, d).slice(0, width * which, width) : all;
  }

  /// [width, hidden]
  Tensor getRecurrence(int64_t d) { return getWeights(2, "R", hidden, d); }

  Function getRecall(int64_t d) { return getProduct(2, "R", hidden, d); }

  Function getActivation(int64_t d, size_t which, bool clips = true) const {
    const Function &function =
        activations[d * activations.size() / directions + which];
    if (!clip || !clips)
      return function;
    return [function, limit = *clip](Tensor sum) {
      return function(clamp(sum, -limit, limit));
    };
  }

  /// The states are inputs 5 on and outputs 1 on. With `splitsBias`, the
  /// recurrence's bias is left for the cell to add.
  void run(ArrayRef<StringRef> stateNames, bool splitsBias,
           function_ref<Cell(int64_t)> makeCell) {
    SmallVector<Tensor> states;
    for (auto [i, name] : llvm::enumerate(stateNames))
      states.push_back(getInitialState(5 + i, name));

    SmallVector<SmallVector<Tensor>> outputs(states.size() + 1);
    for (int64_t d = 0; d < directions && !b.failed(); ++d) {
      Tensor bias = getBias(d, 0);
      Recurrence recurrence{.project = getProduct(1, "W", x.getDim(2), d),
                            .bias = bias && !splitsBias ? bias + getBias(d, 1)
                                                        : bias,
                            .cell = makeCell(d),
                            .lengths = lengths,
                            .isReversed = d == 1 || direction == "reverse",
                            .givesOutputs = node.hasOutput(0),
                            .hidesEnded = isQuantized && batch != 1};
      auto initial = llvm::map_to_vector(
          states, [&](Tensor state) { return state.at(0, d); });
      for (auto [i, result] :
           llvm::enumerate(runDirection(recurrence, initial))) {
        if (lengths && i < states.size())
          result = where(isEqual(lengths, 0), 0, result);
        outputs[i].push_back(result.unsqueeze(result.getRank() - 2));
      }
    }
    if (!b.failed())
      setOutputs(outputs);
  }

private:
  void setLengths(Tensor given) {
    lengths = given.unsqueeze(1);
    Tensor longest = given.reduce(ReduceKind::Max);
    b.check(b.readSize(longest, "sequence_lens"), AtMost, x.getDim(0),
            "sequence_lens holds {0}, but there are only {1} steps");
    b.check(0, AtMost,
            b.readSize(given.reduce(ReduceKind::Min), "sequence_lens"),
            "sequence_lens holds {1}");
    // Steps that no sequence reaches must not widen the range.
    if (isQuantized)
      x = where(isLess(b.getIota(x.getDim(0)), longest).alignTo(0, 3), x, 0);
  }

  Tensor getWeights(size_t index, StringRef name, const Dim &depth, int64_t d) {
    return getShaped(node, index, name, {directions, width, depth}).at(0, d);
  }

  /// The product with input 1 or 2. Quantised weights have their scales and
  /// zero points from input 8 on, and each call quantises its whole operand.
  Function getProduct(size_t index, StringRef name, const Dim &depth,
                      int64_t d) {
    if (!isQuantized)
      return multiplyByRows(getWeights(index, name, depth, d));
    auto read = [&](size_t position, StringRef suffix) {
      bool isPerUnit = node.getInput(position).getRank() > 1;
      return getShaped(node, position, (name + suffix).str(),
                       isPerUnit ? Shape{directions, width} : Shape{directions})
          .at(0, d);
    };
    Quantized weights{
        getShaped(node, index, name, {directions, depth, width}).at(0, d),
        read(6 + 2 * index, "_scale"), read(7 + 2 * index, "_zero_point")};
    return [weights](Tensor rows) {
      auto [levels, scale, zeroPoint] = quantizeDynamically(rows);
      return multiplyQuantized(levels, zeroPoint, weights.data,
                               weights.zeroPoint)
                 .cast(scale.getElementType()) *
             (scale * weights.scale);
    };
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

  SmallVector<Tensor> runDirection(Recurrence recurrence,
                                   ArrayRef<Tensor> initial) {
    if (!(lengths && recurrence.isReversed && recurrence.hidesEnded))
      return recurrence.run(x, initial);
    // Rows that are quantised together are equally far from their ends.
    recurrence.isReversed = false;
    SmallVector<Tensor> results =
        recurrence.run(reverseEach(x, lengths), initial);
    if (results.size() > initial.size())
      results.back() = reverseEach(results.back(), lengths);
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
  bool isBatchFirst, isQuantized;
  SmallVector<Function> activations;
  Dim batch, hidden, width;
  std::optional<double> clip;
};
} // namespace

static void importRnn(Node &node, GraphBuilder &b) {
  Layer layer(node, b, /*gates=*/1, {"Tanh"});
  layer.run({"initial_h"}, /*splitsBias=*/false, [&](int64_t d) {
    return RnnCell{layer.getRecall(d), layer.getActivation(d, 0)};
  });
}

static void importGru(Node &node, GraphBuilder &b) {
  Layer layer(node, b, /*gates=*/3, {"Sigmoid", "Tanh"});
  bool resetsLast = node.getFlag("linear_before_reset");
  layer.run({"initial_h"}, /*splitsBias=*/resetsLast, [&](int64_t d) {
    return GruCell{.recurrence = layer.getRecurrence(d).transpose({1, 0}),
                   .bias = resetsLast ? layer.getBias(d, 1) : Tensor(b),
                   .order = {.reset = 1, .update = 0},
                   .gate = layer.getActivation(d, 0),
                   .candidate = layer.getActivation(d, 1),
                   .resetsFirst = !resetsLast};
  });
}

template <bool IsQuantized>
static void importLstm(Node &node, GraphBuilder &b) {
  Layer layer(node, b, /*gates=*/4, {"Sigmoid", "Tanh", "Tanh"}, IsQuantized);
  layer.run({"initial_h", "initial_c"}, /*splitsBias=*/false, [&](int64_t d) {
    return LstmCell{
        .recall = layer.getRecall(d),
        .peepholes = layer.getParameter(7, "P", 3, d),
        .order = {.input = 0, .forget = 2, .candidate = 3, .output = 1},
        .gate = layer.getActivation(d, 0),
        .candidate = layer.getActivation(d, 1),
        .output = layer.getActivation(d, 2, /*clips=*/false),
        .isCoupled = node.getFlag("input_forget")};
  });
}

Family getRecurrentOperators() {
  static constexpr Operator operators[] = {
      {"GRU", 7, importGru},
      {"LSTM", 7, importLstm</*IsQuantized=*/false>},
      {"RNN", 7, importRnn},
      {"com.microsoft.DynamicQuantizeLSTM", 1,
       importLstm</*IsQuantized=*/true>},
  };
  return {"Recurrent layers", operators};
}

} // namespace kiln::onnx

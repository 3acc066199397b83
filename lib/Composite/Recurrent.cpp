// The cells of recurrent layers, and the loop over time that applies them.

#include "kiln/Composite/Recurrent.h"
#include "Expect.h"
#include "kiln/Composite/ControlFlow.h"

namespace kiln::composite {

Function multiplyByRows(Tensor weight) {
  return [columns = weight.transpose({1, 0})](Tensor x) {
    return matmul(x, columns);
  };
}

Tensor requireShape(Tensor x, ArrayRef<Dim> shape, StringRef name) {
  return x ? expectShape(x.widen(), shape, name) : x;
}

//===----------------------------------------------------------------------===//
// Cells
//===----------------------------------------------------------------------===//

/// The share of `count` gates in the last axis of `x`, from gate `first` on.
static Tensor getGates(Tensor x, const Dim &units, int64_t first,
                       int64_t count = 1) {
  return x.slice(x.getRank() - 1, units * first, units * count);
}

SmallVector<Tensor> RnnCell::operator()(Tensor x,
                                        ArrayRef<Tensor> states) const {
  return {activation(recall(states[0]) + x)};
}

SmallVector<Tensor> GruCell::operator()(Tensor x,
                                        ArrayRef<Tensor> states) const {
  constexpr int64_t kCandidate = 2;
  Tensor hidden = states[0];
  Dim units = hidden.getDim(1);
  Tensor recalled =
      matmul(hidden, getGates(recurrence, units, 0, resetsFirst ? 2 : 3));
  if (bias)
    recalled = recalled + bias;
  auto open = [&](int64_t which) {
    return gate(getGates(x, units, which) + getGates(recalled, units, which));
  };
  Tensor update = open(order.update), reset = open(order.reset);
  Tensor past = resetsFirst ? matmul(reset * hidden,
                                     getGates(recurrence, units, kCandidate))
                            : reset * getGates(recalled, units, kCandidate);
  Tensor fresh = candidate(past + getGates(x, units, kCandidate));
  return {(1 - update) * fresh + update * hidden};
}

SmallVector<Tensor> LstmCell::operator()(Tensor x,
                                         ArrayRef<Tensor> states) const {
  Tensor sums = recall(states[0]) + x, before = states[1];
  Dim units = before.getDim(1);
  auto open = [&](int64_t which, Tensor memory) {
    Tensor sum = getGates(sums, units, which);
    return gate(peepholes ? sum + getGates(peepholes, units, which) * memory
                          : sum);
  };
  Tensor input = open(order.input, before);
  Tensor forget = isCoupled ? 1 - input : open(order.forget, before);
  Tensor memory = forget * before +
                  input * candidate(getGates(sums, units, order.candidate));
  Tensor hidden = open(order.output, memory) * output(memory);
  return {projection ? projection(hidden) : hidden, memory};
}

//===----------------------------------------------------------------------===//
// Layers
//===----------------------------------------------------------------------===//

SmallVector<Tensor> Recurrence::run(Tensor x, ArrayRef<Tensor> initial) const {
  GraphBuilder &b = x.getBuilder();
  Dim steps = x.getDim(0), batch = x.getDim(1);
  b.noteDimensions(steps);
  Tensor projected = project(x.merge(0, 2));
  if (bias)
    projected = projected + bias;

  auto step = [&](const Dim &number, ArrayRef<Tensor> states) {
    // In reverse, a short sequence starts late.
    Dim time = isReversed ? steps - 1 - number : number;
    Tensor isLive = lengths ? isLess(time, lengths) : lengths;
    SmallVector<Tensor> shown(states);
    if (isLive && hidesEnded)
      shown[0] = where(isAtMost(time, lengths), states[0], 0);
    Iteration next{cell(projected.slice(0, time * batch, batch), shown)};
    if (givesOutputs)
      next.items = {isLive ? where(isLive, next.states[0], 0) : next.states[0]};
    if (isLive)
      for (auto [state, before] : llvm::zip_equal(next.states, states))
        state = where(isLive, state, before);
    return next;
  };
  SmallVector<Tensor> results = buildLoop(b, steps, initial, step);
  if (isReversed && results.size() > initial.size())
    results.back() = reverse(results.back(), 0);
  return results;
}

SmallVector<Tensor> RecurrentLayer::run(Tensor x, ValueRange initial) const {
  GraphBuilder &b = x.getBuilder();
  bool isLstm = cell == "lstm", isGru = cell == "gru";
  b.require(x.getRank() == 3, "the input must have rank 3");
  b.require(isLstm || !projection, "only an LSTM has a projection");
  if (!b.require(initial.size() == (isLstm ? 2 : 1),
                 "an LSTM has two states, and any other cell has one"))
    return {};

  // The weights have the better claim to a static size, which packing needs.
  Dim batch = x.getDim(1), features = weight.getDim(1);
  Dim hidden = recurrence.getDim(1);
  Dim units = projection ? projection.getDim(1) : hidden;
  Dim width = units * (isLstm ? 4 : isGru ? 3 : 1);
  SmallVector<Tensor> states{
      requireShape({b, initial[0]}, {batch, hidden}, "the hidden state")};
  if (isLstm)
    states.push_back(
        requireShape({b, initial[1]}, {batch, units}, "the memory"));
  Tensor rows = requireShape(recurrence, {width, hidden}, "the recurrence");
  Tensor lateBias = requireShape(hiddenBias, width, "the hidden bias");
  Recurrence layer{.project = multiplyByRows(
                       requireShape(weight, {width, features}, "the weight")),
                   .bias = requireShape(inputBias, width, "the input's bias"),
                   .cell = {},
                   .lengths = {b},
                   .isReversed = isReversed};
  if (lateBias && !isGru)
    layer.bias = layer.bias ? layer.bias + lateBias : lateBias;

  if (isGru) {
    layer.cell = GruCell{rows.transpose({1, 0}), lateBias};
  } else if (isLstm) {
    LstmCell lstm{multiplyByRows(rows), /*peepholes=*/{b}};
    if (projection)
      lstm.projection = multiplyByRows(
          requireShape(projection, {hidden, units}, "the projection"));
    layer.cell = lstm;
  } else {
    layer.cell = RnnCell{multiplyByRows(rows),
                         cell == "relu" ? activate<ReluOp> : activate<TanhOp>};
  }

  SmallVector<Tensor> results = layer.run(
      requireShape(x, {x.getDim(0), batch, features}, "the input"), states);
  for (Tensor &result : results)
    result = result.cast(x.getElementType());
  if (!results.empty())
    results.insert(results.begin(), results.pop_back_val());
  return results;
}

} // namespace kiln::composite

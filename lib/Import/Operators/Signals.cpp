// Imports Fourier transforms, windows and mel filters.

#include "kiln/Composite/Signals.h"
#include "Operators.h"
#include "kiln/Composite/ControlFlow.h"

#include <cfloat>

namespace kiln::onnx {

using enum ShapeConstraint::Relation;

/// Builds the one result of `build(choice)`, for whichever of `choices` is
/// equal to `value` when the model runs. The last stands for all others.
static Tensor buildSwitch(GraphBuilder &b, const Dim &value,
                          ArrayRef<int64_t> choices,
                          function_ref<Tensor(int64_t)> build) {
  if (choices.size() == 1)
    return build(choices[0]);
  SmallVector<Tensor> results =
      buildIf(b, b.ifEqual(value, choices[0], 1, 0), [&](bool isFirst) {
        return SmallVector<Tensor>{
            isFirst ? build(choices[0])
                    : buildSwitch(b, value, choices.drop_front(), build)};
      });
  return results.empty() ? Tensor(b) : results[0];
}

/// The signals along `axis` of `x`, whose last axis has `parts` numbers.
static Complex getSignals(Tensor x, int64_t axis, int64_t parts) {
  int64_t last = x.getRank() - 2;
  Dim length = x.getDim(last);
  Tensor numbers = x.reshape(last, 2, length * parts);
  auto getPart = [&](int64_t part) {
    return numbers.slice(last, part, length, parts).moveAxis(axis, last);
  };
  return {getPart(0), parts == 2 ? getPart(1) : Tensor(x.getBuilder())};
}

/// Has `build` handle a real or a complex `x`. If the size that tells them
/// apart is dynamic and both `kinds` are allowed, the run chooses.
static Tensor buildForParts(Tensor x, ArrayRef<int64_t> kinds,
                            function_ref<Tensor(int64_t)> build) {
  GraphBuilder &b = x.getBuilder();
  Dim parts = x.getDim(-1);
  b.check(1, AtMost, parts, "the last dimension must be 1 or 2, not {1}");
  b.check(parts, AtMost, 2, "the last dimension must be 1 or 2, not {0}");
  b.check(parts, AtMost, kinds.back(),
          "a one-sided transform needs a real signal; set onesided to 0");
  return b.failed() ? Tensor(b) : buildSwitch(b, parts, kinds, build);
}

/// The forward transform. For a real signal, an imaginary part of zero becomes
/// a positive one far below any rounding error. ONNX has no atan2, and
/// exporters spell a phase with `y / x` and `y > 0`, so an exact zero would
/// give -π in place of π, or NaN. Other runtimes leave noise there.
static Tensor analyze(Complex signals, const Dim &length, bool isOneSided) {
  GraphBuilder &b = signals.real.getBuilder();
  Tensor pairs = dft(signals, length, Direction::Forward, isOneSided, 0);
  if (signals.imaginary || b.failed())
    return pairs;
  bool isDouble = pairs.getElementType().isF64();
  Tensor real = pairs.slice(pairs.getRank() - 1, 0, 1);
  Tensor trace = maximum(real.apply<AbsOp>() * (isDouble ? 0x1p-106 : 0x1p-48),
                         isDouble ? DBL_MIN : FLT_MIN);
  Tensor isImaginary = isEqual(b.getIota(2), 1);
  return where(isImaginary & isEqual(pairs, 0), trace, pairs);
}

static void importDft(Node &node, GraphBuilder &b) {
  Tensor x = node.getFloatInput(0);
  int64_t last = x.getRank() - 2;
  bool isInverse = node.getFlag("inverse"),
       isOneSided = node.getFlag("onesided");
  std::optional<Dim> length;
  if (Tensor given = node.getOptional(1))
    length = b.readSize(given, "dft_length");
  Dim axis = node.getOpset() < 20 ? node.getInt("axis", 1) : -2;
  if (node.getOpset() >= 20 && node.getOptional(2))
    axis = b.readSize(node.getInput(2), "axis");
  if (!b.require(last >= 0, "the input needs at least two dimensions"))
    return;
  b.check(-x.getRank(), AtMost, axis, "axis {1} is out of range");
  b.check(axis, AtMost, last + 1, "axis {0} is out of range");
  axis = b.ifLess(axis, 0, axis + x.getRank(), axis);
  b.check(axis, AtMost, last,
          "the axis must not be the last, which holds the parts of a number");

  auto transform = [&](int64_t along, int64_t parts) {
    Complex signals = getSignals(x, along, parts);
    Dim size = x.getDim(along);
    size = length.value_or(isInverse && isOneSided ? 2 * (size - 1) : size);
    // A run may never choose an axis that is too short.
    b.checkIfReached(1, AtMost, size, "the length must be positive, not {1}");
    size = size.isAtMost(0) ? 1 : size;
    if (isInverse && isOneSided)
      return inverseRealDft(signals, size, 1)
          .moveAxis(last, along)
          .unsqueeze(last + 1);
    Tensor pairs = isInverse ? dft(signals, size, Direction::Inverse, false, 1)
                             : analyze(signals, size, isOneSided);
    return pairs.moveAxis(last, along);
  };
  Ints kinds = isOneSided && !isInverse ? Ints{1} : Ints{1, 2};
  node.setOutput(buildForParts(x, kinds, [&](int64_t parts) {
    return buildSwitch(b, axis, getRange(0, last + 1),
                       [&](int64_t along) { return transform(along, parts); });
  }));
}

static void importStft(Node &node, GraphBuilder &b) {
  Tensor x = node.getFloatInput(0), window = node.getOptional(2);
  // PyTorch's exporter leaves out the last dimension of a real signal.
  if (x.getRank() == 2)
    x = x.unsqueeze(2);
  b.require(x.getRank() == 3, "the signal must be [batch, length, 1 or 2]");
  Dim step = b.readSize(node.getInput(1), "frame_step");
  Dim length = window ? window.getDim(0) : x.getDim(1);
  if (Tensor given = node.getOptional(3)) {
    Dim stated = b.readSize(given, "frame_length");
    if (window)
      b.check(length, Equal, stated,
              "the window has {0} elements, but frame_length is {1}");
    if (!window || stated.isConstant())
      length = stated;
  }
  bool isOneSided = node.getFlag("onesided", true);
  Ints kinds = isOneSided ? Ints{1} : Ints{1, 2};
  node.setOutput(buildForParts(x, kinds, [&](int64_t parts) {
    Complex frames = getSignals(x, 1, parts).map([&](Tensor part) {
      return cutFrames(part.widen(), length, step, window.widen());
    });
    return analyze(frames, length, isOneSided).cast(x.getElementType());
  }));
}

static void setTable(Node &node, Tensor table) {
  Type f32 = table.getBuilder().ops.getF32Type();
  node.setOutput(table.cast(node.getElementType("output_datatype", f32)));
}

static void importWindow(Node &node, GraphBuilder &b,
                         ArrayRef<double> coefficients) {
  setTable(node, cosineWindow(b, b.readSize(node.getInput(0), "size"),
                              node.getFlag("periodic", true), coefficients));
}

static void importBlackmanWindow(Node &node, GraphBuilder &b) {
  importWindow(node, b, {0.42, -0.5, 0.08});
}

static void importHammingWindow(Node &node, GraphBuilder &b) {
  if (node.getOpset() < 29)
    return importWindow(node, b, {25.0 / 46, -21.0 / 46});
  importWindow(node, b,
               {node.getFloat("alpha", 0.54F), -node.getFloat("beta", 0.46F)});
}

static void importHannWindow(Node &node, GraphBuilder &b) {
  importWindow(node, b, {0.5, -0.5});
}

static void importMelWeightMatrix(Node &node, GraphBuilder &b) {
  Dim bands = b.readSize(node.getInput(0), "num_mel_bins");
  Dim length = b.readSize(node.getInput(1), "dft_length");
  Dim rate = b.readSize(node.getInput(2), "sample_rate");
  Tensor low = node.getFloatInput(3), high = node.getFloatInput(4);
  setTable(node, melFilters(bands, length, rate, low, high));
}

Family getSignalOperators() {
  static constexpr Operator operators[] = {
      {"BlackmanWindow", 17, importBlackmanWindow},
      {"DFT", 17, importDft},
      {"HammingWindow", 17, importHammingWindow},
      {"HannWindow", 17, importHannWindow},
      {"MelWeightMatrix", 17, importMelWeightMatrix},
      {"STFT", 17, importStft},
  };
  return {"Signals", operators};
}

} // namespace kiln::onnx

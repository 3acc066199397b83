// Imports the operators that sample an image between its pixels.

#include "Operators.h"
#include "kiln/Composite/Sampling.h"
#include "kiln/Dialect/Constants.h"

#include <cmath>

namespace kiln::onnx {

static Tensor toIndex(Tensor x) {
  return x.cast(x.getBuilder().ops.getI64Type());
}

static Tensor toFloat(GraphBuilder &b, const Dim &size) {
  return b.getSizes(size).reshape({}).cast(b.ops.getF32Type());
}

namespace {
/// How one axis is resized. `from` and `to` bound the region of interest.
struct AxisPlan {
  int64_t axis;
  Dim input, output;
  Tensor scale, from, to;
};

struct ResizeOptions {
  StringRef mode, coordinates = "asymmetric", rounding = "legacy";
  Filter filter = Filter::parse(mode);
  bool isAntialiased = false, excludesOutside = false;
  double extrapolation = 0;

  bool crops() const { return coordinates == "tf_crop_and_resize"; }
};
} // namespace

//===----------------------------------------------------------------------===//
// Resize
//===----------------------------------------------------------------------===//

/// Where in the input each element of the output lies.
static Tensor getCoordinates(const AxisPlan &plan, StringRef mode) {
  GraphBuilder &b = plan.scale.getBuilder();
  Tensor in = toFloat(b, plan.input), out = toFloat(b, plan.output);
  Tensor x = b.getIota(plan.output).cast(b.ops.getF32Type());
  if (mode == "asymmetric")
    return x / plan.scale;
  if (mode == "align_corners")
    return x * (in - 1) / maximum(out - 1, 1);
  if (mode == "tf_half_pixel_for_nn")
    return (x + 0.5) / plan.scale;
  if (mode == "tf_crop_and_resize")
    return where(isLess(1, out),
                 plan.from * (in - 1) +
                     x * (plan.to - plan.from) * (in - 1) / (out - 1),
                 0.5 * (plan.from + plan.to) * (in - 1));
  if (mode == "half_pixel_symmetric") {
    // In f64, as in ONNX Runtime: it decides on which side of a pixel x falls.
    auto widen = [&](Tensor value) { return value.cast(b.ops.getF64Type()); };
    Tensor offset = in / 2 * (1 - out / (plan.scale * in));
    return (widen(offset) + (widen(x) + 0.5) / widen(plan.scale) - 0.5)
        .cast(b.ops.getF32Type());
  }
  Tensor centred = (x + 0.5) / plan.scale - 0.5;
  if (mode == "pytorch_half_pixel")
    return where(isLess(1, out), centred, 0);
  return centred;
}

static Tensor roundCoordinates(Tensor x, Tensor scale, StringRef rounding) {
  Tensor down = math(MathKind::Floor, x), up = math(MathKind::Ceil, x);
  if (rounding == "floor" || rounding == "ceil")
    return rounding == "floor" ? down : up;
  if (rounding == "legacy")
    return where(isLess(scale, 1), up, down);
  // In f32, 2 / (4 / 13) falls just short of 6.5. As in ONNX Runtime, what is
  // that near counts as a tie.
  constexpr double kSlack = 1e-6;
  double turn = rounding == "round_prefer_floor" ? 0.5 + kSlack : 0.5 - kSlack;
  return where(isLess(x - down, turn), down, up);
}

static Tensor resizeAxis(Tensor x, const AxisPlan &plan,
                         const ResizeOptions &options) {
  auto is = [](Tensor scalar, double number) {
    return scalar && getSplatValue(scalar.getValue()) == number;
  };
  if (plan.input == plan.output && is(plan.scale, 1) && is(plan.from, 0) &&
      is(plan.to, 1))
    return x;
  // An axis that is not scaled stays as it is, whatever the mode would shift.
  Tensor coordinates = getCoordinates(plan, options.coordinates);
  if (options.coordinates == "tf_half_pixel_for_nn")
    coordinates = where(isEqual(plan.scale, 1), coordinates - 0.5, coordinates);
  if (options.mode == "nearest") {
    Tensor nearest =
        roundCoordinates(coordinates, plan.scale, options.rounding);
    x = x.gather(clamp(toIndex(nearest), 0, plan.input - 1), plan.axis);
  } else {
    Tensor zoom =
        options.isAntialiased ? minimum(plan.scale, 1) : Tensor(x.getBuilder());
    x = Blend::around(coordinates, plan.input, options.filter, zoom,
                      options.excludesOutside)
            .apply(x, plan.axis);
  }
  if (!options.crops())
    return x;
  Tensor isOutside =
      isLess(coordinates, 0) | isLess(plan.input - 1, coordinates);
  return where(isOutside.alignTo(plan.axis, x.getRank()), options.extrapolation,
               x);
}

/// floor(size * scale). For a simple scale this is an expression, so that the
/// sizes of a network's branches are known to agree.
static Dim scaleSize(const Dim &size, Tensor scale) {
  constexpr int64_t kUnit = 64;
  GraphBuilder &b = scale.getBuilder();
  std::optional<double> known =
      scale ? getSplatValue(scale.getValue()) : std::nullopt;
  if (known &&
      !b.require(*known > 0 && *known < INT32_MAX, "a scale is out of range"))
    return size;
  if (known && std::fmod(*known * kUnit, 1) == 0)
    return Dim::floorDiv(size * static_cast<int64_t>(*known * kUnit), kUnit);
  return b.readSize(toIndex(toFloat(b, size) * scale), "the size");
}

static void planSizes(Node &node, MutableArrayRef<AxisPlan> plans,
                      Tensor list) {
  GraphBuilder &b = list.getBuilder();
  Shape sizes = b.readSizes(list, "sizes");
  StringRef policy = node.getChoice("keep_aspect_ratio_policy",
                                    {"stretch", "not_larger", "not_smaller"});
  if (!b.require(sizes.size() == plans.size(),
                 "sizes needs one entry for each axis"))
    return;
  Tensor common(b);
  for (auto [plan, size] : llvm::zip_equal(plans, sizes)) {
    plan.output = size;
    plan.scale =
        size == plan.input ? toFloat(b, 1) : toFloat(b, size) / plan.input;
    common = !common                  ? plan.scale
             : policy == "not_larger" ? minimum(common, plan.scale)
                                      : maximum(common, plan.scale);
  }
  if (policy == "stretch")
    return;
  for (AxisPlan &plan : plans) {
    plan.scale = common;
    plan.output = b.readSize(toIndex(common * plan.input + 0.5), "the size");
  }
}

static void resize(Node &node, const ResizeOptions &options, Tensor region,
                   Tensor scales, Tensor sizes) {
  Tensor input = node.getInput(0);
  GraphBuilder &b = input.getBuilder();
  b.require(options.mode == "nearest" || input.isFloat(),
            "mode \"" + options.mode +
                "\" is not supported for integers; cast to float first");
  int64_t rank = input.getRank();
  Ints axes = normalizeAxes(b, node.getInts("axes", getRange(0, rank)), rank);
  auto count = std::ssize(axes);
  SmallVector<AxisPlan, 0> plans;
  for (auto [i, axis] : llvm::enumerate(axes)) {
    auto bound = [&, i = i](int64_t side) {
      return options.crops() && region ? region.reshape({2, count})
                                             .at(0, side)
                                             .at(0, i)
                                             .cast(b.ops.getF32Type())
                                       : toFloat(b, side);
    };
    plans.push_back({axis, input.getDim(axis), 0, {b}, bound(0), bound(1)});
  }
  // Opset 11 passes an empty tensor for whichever list it does not use.
  if (sizes && sizes.getDim(0) != 0) {
    planSizes(node, plans, sizes);
  } else {
    node.ignore({"keep_aspect_ratio_policy"});
    for (auto [i, plan] : llvm::enumerate(plans)) {
      plan.scale = scales.reshape({count}).at(0, i).cast(b.ops.getF32Type());
      plan.output = scaleSize(plan.input, plan.scale);
    }
  }
  // Inner axes go first, so that the last and largest step copies whole rows.
  llvm::sort(plans, [](auto &a, auto &z) { return a.axis > z.axis; });
  Tensor x = options.mode == "nearest" ? input : input.widen();
  for (const AxisPlan &plan : plans)
    x = resizeAxis(x, plan, options);
  node.setOutput(x.cast(input.getElementType()));
}

static void importUpsample(Node &node, GraphBuilder &b) {
  Tensor scales = node.getOpset() < 9 ? b.getFloats(node.getFloats("scales"))
                                      : node.getInput(1);
  resize(node, {node.getChoice("mode", {"nearest", "linear", "bilinear"})}, {b},
         scales, {b});
}

static void importResize(Node &node, GraphBuilder &b) {
  if (node.getOpset() < 11)
    return importUpsample(node, b);
  ResizeOptions options{node.getChoice("mode", {"nearest", "linear", "cubic"})};
  options.coordinates =
      node.getChoice("coordinate_transformation_mode",
                     {"half_pixel", "half_pixel_symmetric",
                      "pytorch_half_pixel", "align_corners", "asymmetric",
                      "tf_half_pixel_for_nn", "tf_crop_and_resize"});
  options.rounding =
      node.getChoice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil",
                                      "floor", "ceil"});
  options.filter.sharpness = node.getFloat("cubic_coeff_a", -0.75F);
  options.isAntialiased = node.getFlag("antialias");
  options.excludesOutside = node.getFlag("exclude_outside");
  options.extrapolation = node.getFloat("extrapolation_value", 0);
  resize(node, options, node.getOptional(1), node.getOptional(2),
         node.getOptional(3));
}

//===----------------------------------------------------------------------===//
// Grids
//===----------------------------------------------------------------------===//

static void importGridSample(Node &node, GraphBuilder &) {
  GridSampling sampling{
      Filter::parse(node.getChoice(
          "mode", {"linear", "nearest", "cubic", "bilinear", "bicubic"})),
      node.getChoice("padding_mode", {"zeros", "border", "reflection"}),
      node.getFlag("align_corners")};
  Tensor x = node.getFloatInput(0);
  node.setOutput(sampling.apply(x, node.getFloatInput(1)));
}

static void importAffineGrid(Node &node, GraphBuilder &b) {
  Tensor theta = node.getFloatInput(0);
  Shape size = b.readSizes(node.getInput(1), "size");
  if (!b.require(size.size() == 4 || size.size() == 5,
                 "size must have 4 or 5 entries"))
    return;
  node.setOutput(makeAffineGrid(theta.reshape(0, 1, size[0]),
                                ArrayRef(size).drop_front(2),
                                node.getFlag("align_corners"), /*lone=*/1));
}

Family getResamplingOperators() {
  static constexpr Operator operators[] = {
      {"AffineGrid", 20, importAffineGrid},
      {"GridSample", 16, importGridSample, "Floats, in 1 to 3 dimensions."},
      {"Resize", 10, importResize, "Integers only in `nearest` mode."},
      {"Upsample", 7, importUpsample, "Integers only in `nearest` mode."},
  };
  return {"Resampling", operators};
}

} // namespace kiln::onnx

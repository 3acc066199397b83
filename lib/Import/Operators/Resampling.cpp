// Imports the operators that sample an image between its pixels. Each computes
// small tables of positions and weights, and looks the pixels up with them.

#include "Operators.h"
#include "kiln/Dialect/Constants.h"

#include <cmath>

namespace kiln::onnx {

static Tensor floor(Tensor x) { return math(MathKind::Floor, x); }

static Tensor toIndex(Tensor x) {
  return x.cast(x.getBuilder().ops.getI64Type());
}

static Tensor toFloat(GraphBuilder &b, const Dim &size) {
  return b.getSizes(size).reshape({}).cast(b.ops.getF32Type());
}

namespace {
/// A linear or cubic interpolation filter.
struct Filter {
  bool isCubic;
  double sharpness = -0.75;

  int64_t getRadius() const { return isCubic ? 2 : 1; }

  /// The weight of a pixel at `offset` from the point that is sampled.
  Tensor weigh(Tensor offset) const {
    Tensor d = offset.apply<AbsOp>();
    if (!isCubic)
      return maximum(1 - d, 0);
    Tensor near = ((sharpness + 2) * d - (sharpness + 3)) * d * d + 1;
    Tensor far = (((d - 5) * d + 8) * d - 4) * sharpness;
    return where(isAtMost(d, 1), near, where(isLess(d, 2), far, 0));
  }
};

/// How one axis is resized. `from` and `to` bound the region of interest.
struct AxisPlan {
  int64_t axis;
  Dim input, output;
  Tensor scale, from, to;
};

struct ResizeOptions {
  StringRef mode, coordinates = "asymmetric", rounding = "legacy";
  Filter filter = {mode == "cubic"};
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
  Tensor centred = (x + 0.5) / plan.scale - 0.5;
  if (mode == "pytorch_half_pixel")
    return where(isLess(1, out), centred, 0);
  if (mode == "half_pixel_symmetric")
    return in / 2 * (1 - out / (plan.scale * in)) + centred;
  return centred;
}

static Tensor roundCoordinates(Tensor x, Tensor scale, StringRef rounding) {
  Tensor down = floor(x), up = math(MathKind::Ceil, x);
  if (rounding == "floor" || rounding == "ceil")
    return rounding == "floor" ? down : up;
  if (rounding == "legacy")
    return where(isLess(scale, 1), up, down);
  auto goesDown =
      rounding == "round_prefer_floor" ? CompareKind::Le : CompareKind::Lt;
  return where(compare(goesDown, x - down, 0.5), down, up);
}

static Tensor interpolate(Tensor x, const AxisPlan &plan, Tensor coordinates,
                          const ResizeOptions &options) {
  GraphBuilder &b = x.getBuilder();
  int64_t axis = plan.axis, rank = x.getRank();
  // Against aliasing, the filter widens as the image shrinks.
  Tensor zoom = options.isAntialiased ? minimum(plan.scale, 1)
                                      : b.getScalar(b.ops.getF32Type(), 1);
  Dim radius = b.readSize(
      toIndex(math(MathKind::Ceil, options.filter.getRadius() / zoom)),
      "the scale");
  Tensor centres = coordinates.unsqueeze(1);
  Tensor taps = floor(centres) +
                (b.getIota(2 * radius) - (radius - 1)).cast(b.ops.getF32Type());
  Tensor weights = options.filter.weigh((taps - centres) * zoom);
  Tensor sources = clamp(toIndex(taps), 0, plan.input - 1);
  if (options.excludesOutside)
    weights = where(isEqual(sources, toIndex(taps)), weights, 0);
  if (options.excludesOutside || options.isAntialiased) {
    Tensor total = weights.reduce(ReduceKind::Sum, 1);
    weights = weights / where(isEqual(total, 0), 1, total);
  }
  weights = weights.cast(x.getElementType());
  if (options.isAntialiased)
    return (x.gather(sources, axis) * weights.alignTo(axis, rank + 1))
        .reduce(ReduceKind::Sum, axis + 1)
        .squeeze(axis + 1);
  // A few taps are cheaper as one elementwise sum than as a reduction.
  auto term = [&](int64_t tap) {
    return x.gather(sources.at(1, tap), axis) *
           weights.at(1, tap).alignTo(axis, rank);
  };
  Tensor sum = term(0);
  for (int64_t tap : llvm::seq<int64_t>(1, 2 * options.filter.getRadius()))
    sum = sum + term(tap);
  return sum;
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
    x = interpolate(x, plan, coordinates, options);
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

namespace {
/// One of the pixels that each point of a grid blends.
struct Tap {
  Tensor row, weight, isInside;
};
} // namespace

static void importGridSample(Node &node, GraphBuilder &b) {
  Tensor x = node.getFloatInput(0), grid = node.getFloatInput(1).widen();
  StringRef mode = node.getChoice(
      "mode", {"linear", "nearest", "cubic", "bilinear", "bicubic"});
  StringRef padding =
      node.getChoice("padding_mode", {"zeros", "border", "reflection"});
  bool alignsCorners = node.getFlag("align_corners");
  int64_t rank = x.getRank() - 2;
  b.check(grid.getDim(-1), ShapeConstraint::Equal, rank,
          "the grid has {0} coordinates for {1} spatial dimensions");
  if (!b.require(rank >= 1 && rank <= 3 && grid.getRank() == x.getRank(),
                 "the input and the grid need 1 to 3 spatial dimensions"))
    return;
  Filter filter{mode.ends_with("cubic")};
  int64_t count = mode == "nearest" ? 1 : 2 * filter.getRadius();

  SmallVector<Tap> taps{{b.getIota(x.getDim(0)).alignTo(0, rank + 1),
                         b.getScalar(grid.getElementType(), 1),
                         b.getScalar(b.ops.getI1Type(), 1)}};
  for (int64_t i : llvm::seq(rank)) {
    Dim size = x.getDim(i + 2);
    Tensor unit = grid.at(rank + 1, rank - 1 - i) + 1;
    Tensor point =
        alignsCorners ? unit / 2 * (size - 1) : (unit * size - 1) / 2;
    Tensor first = count == 1 ? math(MathKind::Round, point)
                              : floor(point) - (filter.getRadius() - 1);
    SmallVector<Tap> refined;
    for (int64_t step : llvm::seq(count)) {
      Tensor position = first + step, index = toIndex(position);
      Tensor source = padding == "reflection"
                          ? reflect(index, size, !alignsCorners)
                          : clamp(index, 0, size - 1);
      for (const Tap &tap : taps)
        refined.push_back({tap.row * size + source,
                           count == 1
                               ? tap.weight
                               : tap.weight * filter.weigh(position - point),
                           tap.isInside & isEqual(index, source)});
    }
    taps = refined;
  }
  Tensor pixels = x.widen().moveAxis(1, rank + 1).merge(0, rank + 1), sum(b);
  for (const Tap &tap : taps) {
    Tensor term = pixels.gather(tap.row, 0) *
                  tap.weight.cast(pixels.getElementType()).alignTo(0, rank + 2);
    if (padding == "zeros")
      term = where(tap.isInside.alignTo(0, rank + 2), term, 0);
    sum = sum ? sum + term : term;
  }
  node.setOutput(sum.moveAxis(rank + 1, 1).cast(x.getElementType()));
}

static void importAffineGrid(Node &node, GraphBuilder &b) {
  Tensor input = node.getFloatInput(0), theta = input.widen();
  Shape size = b.readSizes(node.getInput(1), "size");
  int64_t rank = std::ssize(size) - 2;
  bool alignsCorners = node.getFlag("align_corners");
  if (!b.require(rank == 2 || rank == 3, "size must have 4 or 5 entries"))
    return;
  theta =
      theta.reshape({size[0], rank, rank + 1}).reshape(1, 0, Shape(rank, 1));
  Tensor grid = theta.at(rank + 2, rank);
  for (int64_t i : llvm::seq(rank)) {
    const Dim &extent = size[i + 2];
    Tensor steps = 2 * b.getIota(extent).cast(theta.getElementType());
    Tensor points =
        alignsCorners ? steps / Dim::max(extent - 1, 1) : (steps + 1) / extent;
    grid = grid +
           theta.at(rank + 2, rank - 1 - i) * (points - 1).alignTo(i, rank + 1);
  }
  node.setOutput(grid.cast(input.getElementType()));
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

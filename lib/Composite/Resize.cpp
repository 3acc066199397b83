// Resizes as PyTorch does, one axis at a time.
//
// Which pixel is read depends on the last bit of a product, so positions are
// computed in the types and in the order of its kernels for the CPU.

#include "kiln/Composite/Sampling.h"
#include "kiln/Dialect/Constants.h"

#include <cmath>

namespace kiln::composite {

/// Selects by a condition on sizes, which is usually known now.
static Tensor choose(const Dim &condition, Tensor onTrue, Tensor onFalse) {
  GraphBuilder &b = onTrue.getBuilder();
  if (condition.isConstant())
    return condition != 0 ? onTrue : onFalse;
  return where(b.getSizes(condition).reshape({}).cast(b.ops.getI1Type()),
               onTrue, onFalse);
}

namespace {
/// One axis, as it is resized.
struct Axis {
  GraphBuilder &b;
  int64_t number;
  Dim input, output;
  /// Null if the sizes give it.
  Tensor scale;

  Dim isKept() const { return b.ifEqual(input, output, 1, 0); }

  /// The distance between two pixels of the result, in pixels of the input.
  Tensor getStep(Type type, bool alignsCorners = false) const {
    Tensor zero = b.getScalar(type, 0);
    if (alignsCorners)
      return choose(b.ifLess(1, output, 1, 0),
                    (zero + (input - 1)) / (output - 1), zero);
    return scale ? (1 / scale).cast(type) : (zero + input) / output;
  }
};
} // namespace

/// PyTorch has a second kernel for small images and for many channels in the
/// last dimension. It computes in f32, and ignores a scale that keeps or
/// doubles a size.
static Dim usesSecondKernel(Tensor x, ArrayRef<Dim> sizes,
                            bool isChannelsLast) {
  GraphBuilder &b = x.getBuilder();
  Dim isSmall =
      sizes.size() == 2 ? b.ifLess(128, sizes[0] + sizes[1], 0, 1) : 0;
  return isChannelsLast ? b.ifLess(3, x.getDim(1), 1, isSmall) : isSmall;
}

static Tensor pickNearest(Tensor x, const Axis &axis, bool isExact,
                          const Dim &isSecondKernel) {
  GraphBuilder &b = axis.b;
  Type f32 = b.ops.getF32Type(), type = x.getElementType();
  Tensor places = b.getIota(axis.output);
  Tensor centres = places.cast(f32) + (isExact ? 0.5 : 0);
  Tensor points = centres * axis.getStep(f32);
  if (type.isF64())
    points = choose(isSecondKernel, points,
                    (centres.cast(type) * axis.getStep(type)).cast(f32));
  Tensor sources = minimum(points.cast(b.ops.getI64Type()), axis.input - 1);
  if (!isExact && axis.scale &&
      std::fmod(getSplatValue(axis.scale.getValue()).value_or(NAN), 1) != 0)
    for (int64_t factor : {1, 2})
      sources =
          choose(b.ifEqual(axis.output, axis.input * factor, isSecondKernel, 0),
                 places / Dim(factor), sources);
  return x.gather(sources, axis.number);
}

/// Gives the first tap that reads a pixel the weight of all that do.
static Tensor mergeRepeatedTaps(const Blend &blend) {
  GraphBuilder &b = blend.sources.getBuilder();
  Tensor isSame =
      isEqual(blend.sources.unsqueeze(2), blend.sources.unsqueeze(1));
  Tensor taps = b.getIota(blend.sources.getDim(1));
  Tensor first = where(isSame, taps, Dim(INT64_MAX)).reduce(ReduceKind::Min, 2);
  Tensor sums =
      where(isSame, blend.weights.unsqueeze(1), 0).reduce(ReduceKind::Sum, 2);
  return where(isEqual(first.squeeze(2), taps), sums.squeeze(2), 0);
}

/// In fixed point, with as many bits as leave the greatest weight in an int16.
static Tensor blendBytes(Tensor x, int64_t axis, Blend blend) {
  constexpr int64_t kMaxBits = 22;
  GraphBuilder &b = x.getBuilder();
  Type i32 = b.ops.getI32Type(), real = blend.weights.getElementType();
  auto getUnit = [](Tensor bits) { return bitwise(BitwiseKind::Shl, 1, bits); };
  Tensor units = getUnit(b.getIota(kMaxBits) + 1).cast(real);
  Tensor fits =
      isLess(blend.weights.reduce(ReduceKind::Max) * units + 0.5, 1 << 15);
  Tensor bits = fits.cast(i32).reduce(ReduceKind::Sum);
  Tensor scaled = blend.weights * getUnit(bits).cast(real);
  blend.weights = where(isLess(scaled, 0), scaled - 0.5, scaled + 0.5);
  Tensor sums = blend.apply(x.cast(i32), axis) + getUnit(bits - 1);
  return clamp(bitwise(BitwiseKind::Shr, sums, bits), 0, 255)
      .cast(x.getElementType());
}

static Tensor interpolate(Tensor x, const Axis &axis, const Resizing &options) {
  GraphBuilder &b = axis.b;
  Filter filter = Filter::parse(options.mode);
  Type type = x.isFloat() ? x.getElementType() : b.ops.getF64Type();
  Tensor places = b.getIota(axis.output);
  Tensor step = axis.getStep(type, options.alignsCorners), zoom(b);

  // Only the cubic kernel for floats heeds a scale that keeps the size. The
  // linear one then blends each pixel with itself, and the others do nothing.
  bool skipsKept = options.isAntialiased || !x.isFloat();
  Dim isKept = skipsKept || filter.kind == Filter::Linear ? axis.isKept() : 0;
  if (skipsKept && isKept == 1)
    return x;
  step = choose(isKept, b.getScalar(type, 1), step);

  Tensor points = options.alignsCorners && !options.isAntialiased
                      ? places.cast(type) * step
                      : (places.cast(type) + 0.5) * step - 0.5;
  if (options.isAntialiased) {
    filter.sharpness = -0.5;
    zoom = minimum(1 / step, 1);
  } else if (filter.kind == Filter::Linear) {
    points = maximum(points, 0);
  }
  Blend blend = Blend::around(points, axis.input, filter, zoom,
                              /*excludesOutside=*/options.isAntialiased);
  if (options.isAntialiased)
    blend.isRead = choose(isKept, isLess(0.5, blend.weights), blend.isRead);
  else if (!x.isFloat())
    blend.weights = mergeRepeatedTaps(blend);
  else
    blend.sources =
        choose(isKept, places.unsqueeze(1).broadcast(blend.sources.getShape()),
               blend.sources);
  return x.isFloat() ? blend.apply(x, axis.number)
                     : blendBytes(x, axis.number, blend);
}

Tensor Resizing::apply(Tensor x, ValueRange sizes, ValueRange scales) const {
  GraphBuilder &b = x.getBuilder();
  Type type = x.getElementType();
  bool isNearest = Filter::parse(mode).kind == Filter::Nearest;
  b.require(x.getRank() == std::ssize(sizes) + 2 &&
                (scales.empty() || scales.size() == sizes.size()),
            "each spatial dimension needs a size, and all or none a scale");
  b.require(!isNearest || !(alignsCorners || isAntialiased),
            "align_corners and antialias do not apply to the nearest pixel");
  if (!b.require(isNearest || x.isFloat() || type.isUnsignedInteger(8),
                 "only floats and uint8 can be blended; cast to float first"))
    return {b};

  Shape outputs = getIndexSizes(b, sizes);
  Dim isSecondKernel = usesSecondKernel(x, outputs, isChannelsLast);
  x = isNearest ? x : x.widen();
  // Inner axes go first, so that the last and largest step copies whole rows.
  for (int64_t i : llvm::reverse(llvm::seq(std::ssize(outputs)))) {
    bool hasScale = !scales.empty() && getSplatValue(scales[i]).value_or(1) > 0;
    Axis axis{b, i + 2, x.getDim(i + 2), outputs[i],
              Tensor(b, hasScale ? scales[i] : Value())};
    for (const Dim &size : {axis.input, axis.output})
      b.check(1, ShapeConstraint::AtMost, size,
              "an image must not be empty, before or after it is resized");
    x = isNearest ? pickNearest(x, axis, mode != "nearest", isSecondKernel)
                  : interpolate(x, axis, *this);
  }
  return x.cast(type);
}

} // namespace kiln::composite

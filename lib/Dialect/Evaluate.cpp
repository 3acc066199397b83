// Walks and converts the elements of constants, and evaluates the ops that only
// move them.

#include "kiln/Dialect/Evaluate.h"
#include "EvaluateSupport.h"
#include "kiln/Dialect/Rounding.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "llvm/ADT/TypeSwitch.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

namespace kiln {
using namespace detail;

//===----------------------------------------------------------------------===//
// Loop nests
//===----------------------------------------------------------------------===//

View detail::getView(ArrayRef<int64_t> shape, size_t rank) {
  View view{SmallVector<int64_t>(rank, 0)};
  int64_t stride = 1;
  for (int64_t size : llvm::reverse(shape)) {
    view.strides[--rank] = size == 1 ? 0 : stride;
    stride *= size;
  }
  return view;
}

namespace {
struct Loop {
  int64_t size;
  /// One for each view.
  SmallVector<int64_t, 4> strides;
  int64_t position = 0;
};
} // namespace

/// The loops from the innermost outwards, joined where every view allows it.
static SmallVector<Loop> coalesce(ArrayRef<int64_t> sizes,
                                  ArrayRef<View> views) {
  SmallVector<Loop> loops;
  for (size_t axis : llvm::reverse(llvm::seq(sizes.size()))) {
    if (sizes[axis] == 1)
      continue;
    auto strides = llvm::map_to_vector<4>(
        views, [&](const View &view) { return view.strides[axis]; });
    if (!loops.empty() && llvm::all_of(llvm::seq(views.size()), [&](size_t i) {
          return strides[i] == loops.back().strides[i] * loops.back().size;
        }))
      loops.back().size *= sizes[axis];
    else
      loops.push_back({sizes[axis], strides});
  }
  if (loops.empty())
    loops.push_back({1, SmallVector<int64_t, 4>(views.size(), 1)});
  return loops;
}

/// Steps an odometer. Returns false once it is back at its start.
static bool advance(MutableArrayRef<Loop> loops, MutableArrayRef<Run> runs) {
  for (Loop &loop : loops) {
    bool wraps = loop.position + 1 == loop.size;
    int64_t steps = wraps ? -loop.position : 1;
    loop.position += steps;
    for (size_t i : llvm::seq(runs.size()))
      runs[i].offset += steps * loop.strides[i];
    if (!wraps)
      return true;
  }
  return false;
}

void detail::forEachRun(ArrayRef<int64_t> sizes, ArrayRef<View> views,
                        function_ref<void(ArrayRef<Run>, int64_t)> visit) {
  if (llvm::is_contained(sizes, 0))
    return;
  SmallVector<Loop> loops = coalesce(sizes, views);
  const Loop &inner = loops.front();
  SmallVector<Run, 4> runs(views.size());
  // Cutting the innermost loop first blocks a transpose for the cache.
  for (int64_t start = 0; start < inner.size; start += kMaxRunLength) {
    for (size_t i : llvm::seq(views.size()))
      runs[i] = {views[i].offset + start * inner.strides[i], inner.strides[i]};
    do
      visit(runs, std::min(kMaxRunLength, inner.size - start));
    while (advance(MutableArrayRef(loops).drop_front(), runs));
  }
}

//===----------------------------------------------------------------------===//
// Element types
//===----------------------------------------------------------------------===//

namespace {
/// A 16-bit float. APFloat converts these too, but some fifty times slower.
template <int FractionBits>
struct Half {
  static constexpr int kBias = (1 << (14 - FractionBits)) - 1;
  static constexpr int kShift = 52 - FractionBits;
  static constexpr uint64_t kRebias = uint64_t{1023 - kBias} << 52;
  static constexpr uint64_t kSign = 0x8000, kLeastNormal = 1 << FractionBits,
                            kInfinity = kSign - kLeastNormal;
  static constexpr double kLeastSubnormal =
      std::bit_cast<double>(kRebias + (1ULL << 52)) / kLeastNormal;

  uint16_t bits;

  Half() = default;
  explicit Half(double value)
      : bits(round(std::abs(value)) | (std::signbit(value) ? kSign : 0)) {}

  explicit operator double() const {
    uint64_t magnitude = bits & ~kSign;
    auto value = std::bit_cast<double>((magnitude << kShift) + kRebias);
    if (magnitude < kLeastNormal)
      value = magnitude * kLeastSubnormal;
    else if (magnitude >= kInfinity)
      value = magnitude == kInfinity ? INFINITY : NAN;
    return bits & kSign ? -value : value;
  }

  /// To the nearest, ties to even.
  static uint64_t round(double magnitude) {
    if (std::isnan(magnitude))
      return kInfinity | kLeastNormal / 2;
    if (magnitude < kLeastSubnormal * kLeastNormal)
      return std::lrint(magnitude / kLeastSubnormal);
    uint64_t wide = std::bit_cast<uint64_t>(magnitude) - kRebias;
    wide += (1ULL << (kShift - 1)) - 1 + ((wide >> kShift) & 1);
    return std::min(wide >> kShift, kInfinity);
  }
};

/// An f8E4M3FN. It has no infinity, so it saturates.
struct Quarter {
  static constexpr double kLargest = 448;

  uint8_t bits;

  Quarter() = default;
  explicit Quarter(double value) {
    APFloat number(std::clamp(value, -kLargest, kLargest));
    bool isInexact = false;
    number.convert(APFloat::Float8E4M3FN(), APFloat::rmNearestTiesToEven,
                   &isInexact);
    bits = number.bitcastToAPInt().getZExtValue();
  }

  explicit operator double() const {
    return APFloat(APFloat::Float8E4M3FN(), APInt(8, bits)).convertToDouble();
  }
};
} // namespace

/// Calls `function` with a value of the C++ type that stores `type`.
template <typename Function>
static void withStorage(Type type, Function function) {
  if (type.isF16())
    return function(Half<10>());
  if (type.isBF16())
    return function(Half<7>());
  if (isa<Float8E4M3FNType>(type))
    return function(Quarter());
  if (isa<FloatType>(type))
    return type.isF32() ? function(0.0F) : function(0.0);
  bool isUnsigned = type.isUnsignedInteger();
  switch (type.getIntOrFloatBitWidth()) {
  case 1:
    return function(false);
  case 8:
    return isUnsigned ? function(uint8_t{}) : function(int8_t{});
  case 16:
    return isUnsigned ? function(uint16_t{}) : function(int16_t{});
  case 32:
    return isUnsigned ? function(uint32_t{}) : function(int32_t{});
  default:
    return isUnsigned ? function(uint64_t{}) : function(int64_t{});
  }
}

template <typename To, typename From>
static To convert(From value) {
  using Limits = std::numeric_limits<To>;
  if constexpr (std::is_class_v<From>)
    return convert<To>(static_cast<double>(value));
  else if constexpr (std::is_floating_point_v<From> && Limits::is_integer &&
                     !std::is_same_v<To, bool>)
    return std::isnan(value)                           ? 0
           : value <= static_cast<From>(Limits::min()) ? Limits::min()
           : value >= static_cast<From>(Limits::max()) ? Limits::max()
                                                       : static_cast<To>(value);
  else
    return static_cast<To>(value);
}

template <typename Wide>
void detail::widen(const ConstantData &data, Run run,
                   MutableArrayRef<Wide> values) {
  if (data.isSplat)
    run = {0, 0};
  const char *bytes = data.bytes.data();
  withStorage(data.type.getElementType(), [=]<typename Stored>(Stored) {
    for (size_t i = 0; i < values.size(); ++i) {
      // Any byte but zero is true, which a C++ bool could not hold.
      std::conditional_t<std::is_same_v<Stored, bool>, uint8_t, Stored> element;
      std::memcpy(&element, bytes + run[i] * sizeof(element), sizeof(element));
      values.data()[i] = convert<Wide>(static_cast<Stored>(element));
    }
  });
}

template <typename Wide>
void detail::narrow(ArrayRef<Wide> values, Type elementType, char *bytes) {
  withStorage(elementType, [=]<typename Stored>(Stored) {
    for (size_t i = 0; i < values.size(); ++i) {
      auto element = convert<Stored>(values.data()[i]);
      std::memcpy(bytes + i * sizeof(element), &element, sizeof(element));
    }
  });
}

template void detail::widen(const ConstantData &, Run, MutableArrayRef<double>);
template void detail::widen(const ConstantData &, Run,
                            MutableArrayRef<int64_t>);
template void detail::widen(const ConstantData &, Run,
                            MutableArrayRef<uint64_t>);
template void detail::narrow(ArrayRef<double>, Type, char *);
template void detail::narrow(ArrayRef<int64_t>, Type, char *);
template void detail::narrow(ArrayRef<uint64_t>, Type, char *);

ElementsAttr detail::getSplatAttr(RankedTensorType type,
                                  ArrayRef<char> element) {
  if (type.getElementType().isInteger(1))
    return DenseElementsAttr::get(type, element.front() != 0);
  return DenseElementsAttr::getFromRawBuffer(type, element);
}

double getMagnitude(const ConstantData &data) {
  double greatest = 0;
  int64_t count = data.isSplat ? 1 : data.type.getNumElements();
  std::array<double, kMaxRunLength> buffer;
  forEachRun(count, getView(count), [&](ArrayRef<Run> runs, int64_t length) {
    MutableArrayRef<double> values(buffer.data(), length);
    widen(data, runs[0], values);
    for (double value : values)
      if (!(std::abs(value) <= greatest))
        greatest = std::isnan(value) ? INFINITY : std::abs(value);
  });
  return greatest;
}

//===----------------------------------------------------------------------===//
// Ops that move elements
//===----------------------------------------------------------------------===//

template <size_t Width>
static void copyRun(const char *source, Run from, char *target, Run to,
                    int64_t length) {
  for (int64_t i = 0; i < length; ++i)
    std::memcpy(target + to[i] * Width, source + from[i] * Width, Width);
}

static void copy(ArrayRef<int64_t> sizes, const ConstantData &source, View from,
                 MutableArrayRef<char> target, const View &to) {
  if (source.isSplat)
    from = getView({}, sizes.size());
  int64_t width = getByteWidth(source.type);
  auto *function = width == 1   ? copyRun<1>
                   : width == 2 ? copyRun<2>
                   : width == 4 ? copyRun<4>
                                : copyRun<8>;
  forEachRun(sizes, {from, to}, [&](ArrayRef<Run> runs, int64_t length) {
    function(source.bytes.data(), runs[0], target.data(), runs[1], length);
  });
}

/// The elements of `input` that `view` picks.
static ElementsAttr pick(RankedTensorType type, const ConstantData &input,
                         const View &view) {
  if (input.isSplat)
    return getSplatAttr(type, input.bytes);
  return getConstantAttr(type, [&](MutableArrayRef<char> bytes) {
    copy(type.getShape(), input, view, bytes, getView(type.getShape()));
  });
}

static ElementsAttr evaluateReshape(ReshapeOp op) {
  ElementsAttr input = op.getInput().getDefiningOp<ConstantOp>().getValue();
  if (auto resource = dyn_cast<DenseResourceElementsAttr>(input))
    return DenseResourceElementsAttr::get(op.getType(),
                                          resource.getRawHandle());
  return cast<DenseElementsAttr>(input).reshape(op.getType());
}

static ElementsAttr evaluateIota(IotaOp op) {
  return getConstantAttr(op.getType(), [&](MutableArrayRef<char> bytes) {
    for (int64_t i : llvm::seq(op.getType().getNumElements()))
      std::memcpy(bytes.data() + i * sizeof(i), &i, sizeof(i));
  });
}

static ElementsAttr evaluateSlice(SliceOp op, const ConstantData &input) {
  View view = getView(input.type.getShape());
  view.offset = linearize(op.getStaticOffsets(), view.strides);
  view.strides = computeElementwiseMul(view.strides, op.getStrides());
  return pick(op.getType(), input, view);
}

static ElementsAttr evaluatePad(PadOp op, const ConstantData &input) {
  RankedTensorType type = op.getType();
  ConstantData border =
      getConstantData(DenseElementsAttr::get(type, Attribute(op.getValue())));
  if (input.isSplat && input.bytes == border.bytes)
    return getSplatAttr(type, input.bytes);
  return getConstantAttr(type, [&](MutableArrayRef<char> bytes) {
    View view = getView(type.getShape());
    copy(type.getShape(), border, view, bytes, view);
    view.offset = linearize(op.getStaticLow(), view.strides);
    copy(input.type.getShape(), input, getView(input.type.getShape()), bytes,
         view);
  });
}

static ElementsAttr evaluateConcat(ConcatOp op, ArrayRef<ConstantData> inputs) {
  if (llvm::all_of(inputs, [&](const ConstantData &input) {
        return input.isSplat && input.bytes == inputs.front().bytes;
      }))
    return getSplatAttr(op.getType(), inputs.front().bytes);
  return getConstantAttr(op.getType(), [&](MutableArrayRef<char> bytes) {
    View view = getView(op.getType().getShape());
    for (const ConstantData &input : inputs) {
      ArrayRef<int64_t> shape = input.type.getShape();
      copy(shape, input, getView(shape), bytes, view);
      view.offset += shape[op.getAxis()] * view.strides[op.getAxis()];
    }
  });
}

static FailureOr<ElementsAttr> evaluateGather(GatherOp op,
                                              const ConstantData &input,
                                              const ConstantData &indices) {
  ArrayRef<int64_t> shape = input.type.getShape();
  int64_t size = shape[op.getAxis()];
  SmallVector<int64_t> rows(indices.type.getNumElements());
  widen<int64_t>(indices, {0, 1}, rows);
  if (llvm::any_of(rows,
                   [&](int64_t row) { return row < -size || row >= size; }))
    return failure();
  if (input.isSplat)
    return getSplatAttr(op.getType(), input.bytes);

  int64_t outer = llvm::product_of(shape.take_front(op.getAxis()));
  int64_t rowBytes = llvm::product_of(shape.drop_front(op.getAxis() + 1)) *
                     getByteWidth(input.type);
  return getConstantAttr(op.getType(), [&](MutableArrayRef<char> bytes) {
    char *next = bytes.data();
    for (int64_t i : llvm::seq(outer))
      for (int64_t row : rows)
        next =
            std::copy_n(input.bytes.data() +
                            (i * size + row + (row < 0 ? size : 0)) * rowBytes,
                        rowBytes, next);
  });
}

/// Sorts positions by `Wide`, in which NaN is the greatest.
template <typename Wide>
static ElementsAttr evaluateArgsort(ArgsortOp op, const ConstantData &input) {
  ArrayRef<int64_t> shape = input.type.getShape();
  int64_t length = shape[op.getAxis()];
  int64_t count = op.getType().getDimSize(op.getAxis());
  int64_t inner = llvm::product_of(shape.drop_front(op.getAxis() + 1));
  SmallVector<Wide, 0> keys(length);
  auto isLess = [&](int64_t first, int64_t second) {
    if (op.getDescending())
      std::swap(first, second);
    return !std::isnan(keys[first]) &&
           (std::isnan(keys[second]) || keys[first] < keys[second]);
  };
  auto precedes = [&](int64_t first, int64_t second) {
    return first < second ? !isLess(second, first) : isLess(first, second);
  };
  return getConstantAttr(op.getType(), [&](MutableArrayRef<char> bytes) {
    for (int64_t line : llvm::seq(input.type.getNumElements() / length)) {
      int64_t row = line / inner, column = line % inner;
      widen<Wide>(input, {row * length * inner + column, inner}, keys);
      auto order = llvm::to_vector(llvm::seq(length));
      llvm::sort(order, precedes);
      for (int64_t i : llvm::seq(count))
        std::memcpy(&bytes[((row * count + i) * inner + column) * sizeof(i)],
                    &order[i], sizeof(i));
    }
  });
}

/// The next op may bring such a result back into range, if it gets it in f32.
static bool overflows16Bits(Operation *op, ArrayRef<ConstantData> operands,
                            ElementsAttr value) {
  auto isFinite = [](const ConstantData &data) {
    return std::isfinite(getMagnitude(data));
  };
  return has16BitFloats(op->getResult(0)) && makesNumbers(op) &&
         !isFinite(getConstantData(value)) && llvm::all_of(operands, isFinite);
}

FailureOr<ElementsAttr> evaluate(Operation *op) {
  if (!isa<ShapedOpInterface>(op) ||
      (op->hasTrait<Sequential>() && !isa<ArgsortOp>(op)) ||
      op->hasTrait<Quantized>() || isa<AppendOp, MergeAttentionOp>(op))
    return failure();
  SmallVector<ConstantData, 3> operands;
  for (Value operand : op->getOperands()) {
    std::optional<ConstantData> data = getConstantData(operand);
    if (!data)
      return failure();
    operands.push_back(std::move(*data));
  }
  RankedTensorType type = getTensorType(op->getResult(0));
  if (type.getNumElements() == 0)
    return getConstantAttr(type, [](MutableArrayRef<char>) {});

  return llvm::TypeSwitch<Operation *, FailureOr<ElementsAttr>>(op)
      .Case(evaluateReshape)
      .Case(evaluateIota)
      .Case([&](SizesOp sizes) {
        return ElementsAttr(
            DenseElementsAttr::get(type, sizes.getStaticSizes()));
      })
      .Case<BitcastOp, BroadcastOp>([&](Operation *) {
        return pick(type, operands[0],
                    getView(operands[0].type.getShape(), type.getRank()));
      })
      .Case([&](TransposeOp transpose) {
        View view = getView(operands[0].type.getShape());
        applyPermutationToVector(view.strides, transpose.getPermutation());
        return pick(type, operands[0], view);
      })
      .Case([&](SliceOp slice) { return evaluateSlice(slice, operands[0]); })
      .Case([&](PadOp pad) { return evaluatePad(pad, operands[0]); })
      .Case([&](ConcatOp concat) { return evaluateConcat(concat, operands); })
      .Case([&](GatherOp gather) {
        return evaluateGather(gather, operands[0], operands[1]);
      })
      .Case([&](ArgsortOp sort) {
        Type element = operands[0].type.getElementType();
        auto *evaluateAs = isa<FloatType>(element) ? evaluateArgsort<double>
                           : element.isUnsignedInteger()
                               ? evaluateArgsort<uint64_t>
                               : evaluateArgsort<int64_t>;
        return evaluateAs(sort, operands[0]);
      })
      .Default([&](Operation *) -> FailureOr<ElementsAttr> {
        FailureOr<ElementsAttr> value = op->hasTrait<Pointwise>()
                                            ? evaluatePointwise(op, operands)
                                            : evaluateLayer(op, operands);
        if (failed(value) || overflows16Bits(op, operands, *value))
          return failure();
        return value;
      });
}

} // namespace kiln

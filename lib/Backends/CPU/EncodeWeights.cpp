// Writes constant weights in the layout that Encoding.h describes.

#include "Encoding.h"
#include "kiln/Linalg/Launches.h"
#include "kiln/Linalg/Packing.h"

#include "mlir/IR/Threading.h"

#include <map>

namespace kiln::cpu {

/// Calls `body` with a value of the C++ type that holds an element of `data`.
/// A float is held as its bits.
template <typename Body>
static auto dispatch(const ConstantData &data, Body body) {
  Type type = data.type.getElementType();
  if (getByteWidth(type) == 1)
    return type.isUnsignedInteger() ? body(uint8_t()) : body(int8_t());
  return getByteWidth(type) == 2 ? body(int16_t()) : body(int32_t());
}

namespace {
/// The listed steps of one panel.
struct StepList {
  std::vector<int32_t> words;
  std::vector<char> bytes;
};

class Encoder {
public:
  Encoder(const Encoding &e, LaunchOp launch)
      : e(e), weights(*e.c, e.c->b, e.groups, launch),
        terms(listOffsets(e.c->b.memory, e.k)),
        columns(e.c->columns.size.getStaticSize()),
        panelsPerBatch(llvm::divideCeilSigned(columns, e.columns)) {
    if (e.c->b.scale)
      scales.emplace(*e.c, *e.c->b.scale, e.groups, launch);
    if (e.c->b.zero)
      zeros.emplace(*e.c, *e.c->b.zero, e.groups, launch);
  }

  int64_t countPanels() const {
    return std::ssize(weights.batches) * panelsPerBatch;
  }

  /// Fills the panel's `bytes`, and returns what must be listed.
  StepList encode(int64_t panel, char *bytes) const {
    Encoding::GroupLayout layout = e.getGroupLayout();
    std::fill_n(bytes, e.getPanelBytes(), 0);
    Place place{panel / panelsPerBatch, 0, panel % panelsPerBatch * e.columns};
    place.count = std::min(e.columns, columns - place.column);
    StepList list;
    Step step(e.step * e.columns), taken(step.size());
    for (; place.group < e.groupCount; ++place.group, bytes += layout.bytes) {
      copyParameter(scales, place, bytes + layout.scale);
      copyParameter(zeros, place, bytes + layout.zero);
      std::vector<uint32_t> corrections(e.biasOfA ? e.columns : 0);
      for (int64_t index : llvm::seq(e.stepsPerGroup)) {
        read(place, index * e.step, step);
        if (e.biasOfA)
          for (auto [at, value] : llvm::enumerate(step))
            corrections[at % e.columns] -= e.biasOfA * value;
        int64_t dense = layout.steps + index * e.getStepBytes();
        if (!e.hasList()) {
          write(step, bytes + dense);
          continue;
        }
        if (!e.isSparse)
          write(take(step, taken), bytes + dense);
        while (!isZero(step)) {
          list.words.push_back(static_cast<int32_t>(index * e.getParts()));
          list.bytes.resize(list.bytes.size() + e.getStepBytes());
          write(take(step, taken), &list.bytes.end()[-e.getStepBytes()]);
        }
      }
      if (e.biasOfA)
        std::memcpy(bytes, corrections.data(), layout.scale);
    }
    return list;
  }

private:
  /// The biased elements of one step, as [k][column].
  using Step = std::vector<int32_t>;
  /// The `count` columns of a panel, in one group.
  struct Place {
    int64_t batch, group, column, count = 0;
  };

  bool isZero(const Step &step) const {
    int32_t mask = e.bits == 32 ? std::numeric_limits<int32_t>::max() : -1;
    return llvm::none_of(step, [&](int32_t value) { return value & mask; });
  }

  static void copyParameter(const std::optional<ConstantOperand> &source,
                            const Place &place, char *bytes) {
    if (!source)
      return;
    const ConstantData &data = source->data;
    int64_t size = getByteWidth(data.type);
    for (int64_t i : llvm::seq(place.count)) {
      int64_t at = source->locate(place.batch, place.group, place.column + i);
      std::memcpy(bytes + i * size, &data.bytes[data.isSplat ? 0 : at * size],
                  size);
    }
  }

  /// Beyond the group and the columns, the elements are 0 and have no bias.
  void read(const Place &place, int64_t first, Step &step) const {
    llvm::fill(step, 0);
    int64_t start = weights.locate(place.batch, place.group, place.column);
    int64_t stride = weights.columnStride, count = place.count;
    auto bias = static_cast<int32_t>(e.biasOfB);
    dispatch(weights.data, [&]<typename T>(T) {
      for (int64_t k : llvm::seq(std::min(e.step, e.groupSize - first))) {
        int32_t *row = &step[k * e.columns];
        int64_t at = start + terms[first + k];
        for (int64_t i = 0; i < count; ++i)
          row[i] = weights.data.load<T>(at + i * stride) + bias;
      }
    });
  }

  /// Moves to `taken` as much of `step` as cannot saturate. A 16-bit lane gets
  /// two elements of each part, which multiply bytes of up to 255.
  const Step &take(Step &step, Step &taken) const {
    llvm::fill(taken, 0);
    if (!e.hasLeftovers()) {
      std::swap(step, taken);
      return taken;
    }
    constexpr int32_t kRoom = std::numeric_limits<int16_t>::max() / 255;
    for (int64_t lane = 0; lane < 2 * e.columns; ++lane) {
      std::array<int32_t, 2> roomBySign{kRoom, kRoom};
      for (int64_t i = 0; i < e.step / 2; ++i) {
        int64_t k = i / 2 * 4 + lane % 2 * 2 + i % 2;
        int64_t at = k * e.columns + lane / 2;
        int32_t &room = roomBySign[step[at] < 0];
        if (std::abs(step[at]) <= room) {
          room -= std::abs(step[at]);
          std::swap(step[at], taken[at]);
        }
      }
    }
    return taken;
  }

  /// `bytes` must be zero.
  void write(const Step &step, char *bytes) const {
    int64_t lane = e.multiplier.getLaneK(), planes = e.getPlanes();
    // The bits from one element of a vector to the next.
    int64_t slot = e.bits * planes, width = e.columns;
    for (int64_t k : llvm::seq(e.step)) {
      int64_t part = k / lane;
      int64_t bit = (part / planes * width * lane + k % lane) * slot +
                    part % planes * e.bits;
      const int32_t *row = &step[k * width];
      char *to = bytes + bit / 8;
      int64_t pitch = lane * slot / 8, shift = bit % 8;
      int32_t mask = llvm::maskTrailingOnes<uint32_t>(e.bits);
      if (e.bits > 8)
        for (int64_t i = 0; i < width; ++i)
          std::memcpy(to + i * pitch, &row[i], e.bits / 8);
      else
        for (int64_t i = 0; i < width; ++i)
          to[i * pitch] =
              static_cast<char>(to[i * pitch] | (row[i] & mask) << shift);
    }
  }

  const Encoding &e;
  ConstantOperand weights;
  std::optional<ConstantOperand> scales, zeros;
  std::vector<int64_t> terms;
  int64_t columns, panelsPerBatch;
};
} // namespace

int64_t countEncodedBits(const Contraction &c, ArrayRef<LaunchOp> launches) {
  if (launches.empty())
    return 0;
  return multipliesBf16(c) && hasConstantB(c, launches)
             ? 16
             : countWeightBits(c, launches);
}

double estimateListedSteps(const Encoding &e, ArrayRef<LaunchOp> launches) {
  constexpr int64_t kSamples = 12;
  std::vector<char> bytes(e.getPanelBytes());
  size_t listed = 0;
  for (int64_t sample : llvm::seq(kSamples)) {
    Encoder encoder(e, launches[sample % launches.size()]);
    int64_t panel = sample * encoder.countPanels() / kSamples;
    listed += encoder.encode(panel, bytes.data()).words.size();
  }
  return static_cast<double>(listed) / (kSamples * e.stepsPerGroup);
}

/// A constant of `size` elements: one `member` of each list, then zeros.
template <typename T>
static ElementsAttr join(MLIRContext *context, int64_t size,
                         ArrayRef<StepList> lists,
                         std::vector<T> StepList::*member) {
  auto type =
      RankedTensorType::get(size, IntegerType::get(context, 8 * sizeof(T)));
  return getConstantAttr(type, [&](MutableArrayRef<char> bytes) {
    auto *next = reinterpret_cast<T *>(bytes.data());
    for (const StepList &list : lists)
      next = llvm::copy(list.*member, next);
    std::fill(reinterpret_cast<char *>(next), bytes.end(), 0);
  });
}

void encodeWeights(func::FuncOp kernel, const Encoding &e,
                   ArrayRef<LaunchOp> launches) {
  MLIRContext *context = kernel.getContext();
  Builder builder(context);
  struct Encoded {
    SmallVector<ElementsAttr, 4> constants;
    std::vector<StepList> lists;
  };
  // Launches that share their weights share the result.
  using Key = std::array<const void *, 3>;
  std::map<Key, size_t> indices;
  std::vector<Encoded> results;
  auto getKey = [&](LaunchOp launch) {
    auto identify = [&](const std::optional<Reading> &operand) -> const void * {
      return operand ? getOperandAt(*operand, launch)
                           .getDefiningOp<ConstantOp>()
                           .getValue()
                           .getAsOpaquePointer()
                     : nullptr;
    };
    return Key{identify(e.c->b), identify(e.c->b.scale), identify(e.c->b.zero)};
  };

  int64_t longestList = 1;
  for (LaunchOp launch : launches) {
    if (!indices.try_emplace(getKey(launch), results.size()).second)
      continue;
    Encoder encoder(e, launch);
    Encoded &result = results.emplace_back();
    result.lists.resize(encoder.countPanels());
    auto type = RankedTensorType::get(
        {encoder.countPanels(), e.getPanelBytes()}, builder.getI8Type());
    result.constants.push_back(
        getConstantAttr(type, [&](MutableArrayRef<char> bytes) {
          parallelFor(context, 0, encoder.countPanels(), [&](size_t panel) {
            result.lists[panel] =
                encoder.encode(panel, bytes.data() + panel * e.getPanelBytes());
          });
        }));
    if (!e.hasList())
      continue;
    SmallVector<int32_t> starts{0};
    for (const StepList &list : result.lists)
      starts.push_back(starts.back() + static_cast<int32_t>(list.words.size()));
    longestList = std::max<int64_t>(longestList, starts.back());
    result.constants.push_back(builder.getI32TensorAttr(starts));
  }

  // A kernel's arguments have one type, so every list has room for the longest.
  if (e.hasList())
    for (Encoded &result : results) {
      std::vector<StepList> lists = std::move(result.lists);
      result.constants.append(
          {join(context, longestList, lists, &StepList::words),
           join(context, longestList * e.getStepBytes(), lists,
                &StepList::bytes)});
    }
  for (ElementsAttr constant : results.front().constants) {
    appendArgument(kernel, constant.getType());
    kernel.setArgAttr(kernel.getNumArguments() - 1, kEncodedAttr,
                      builder.getUnitAttr());
  }
  for (LaunchOp launch : launches)
    for (ElementsAttr constant : results[indices[getKey(launch)]].constants)
      appendConstant(launch, constant);
}

} // namespace kiln::cpu

// Reads, changes and joins sequences in each of their forms.

#include "Sequence.h"
#include "Paths.h"

#include "llvm/Support/FormatVariadic.h"

namespace kiln::onnx {

using enum ShapeConstraint::Relation;
using List = Sequence::List;
using Packed = Sequence::Packed;
using Slices = Sequence::Slices;

bool canBeListed(const Dim &length) {
  constexpr int64_t kMaxListed = 1024;
  return length.isConstant() && length.isAtMost(kMaxListed);
}

ItemType getItemType(Tensor item) {
  return {item.getElementType(),
          llvm::to_vector_of<std::optional<Dim>, 4>(item.getShape())};
}

void ItemType::meet(GraphBuilder &b, const ItemType &other) {
  if (!b.require(elementType == other.elementType &&
                     getRank() == other.getRank(),
                 llvm::formatv("a sequence holds both {0} of rank {1} and {2} "
                               "of rank {3}, which is not supported unless its "
                               "length and positions are known when compiling",
                               elementType, getRank(), other.elementType,
                               other.getRank())))
    return;
  for (auto [size, otherSize] : llvm::zip_equal(sizes, other.sizes))
    if (size != otherSize)
      size.reset();
}

//===----------------------------------------------------------------------===//
// Lists
//===----------------------------------------------------------------------===//

/// Finds an item by bisection, so that no other is touched.
static Tensor choose(GraphBuilder &b, ArrayRef<Tensor> items,
                     const Dim &index) {
  if (items.size() == 1)
    return items.front();
  int64_t half = std::ssize(items) / 2;
  SmallVector<Tensor> chosen =
      buildIf(b, b.ifLess(index, half, 1, 0), [&](bool isEarly) {
        return List{isEarly ? choose(b, items.take_front(half), index)
                            : choose(b, items.drop_front(half), index - half)};
      });
  return chosen.empty() ? Tensor(b) : chosen.front();
}

/// The row of a table for an item that begins at `start`.
static Tensor describe(Tensor item, const Dim &start) {
  Shape row = item.getShape();
  row.insert(row.begin(), start);
  return item.getBuilder().getSizes(row);
}

static Packed packList(GraphBuilder &b, ArrayRef<Tensor> items,
                       const ItemType &type) {
  if (items.empty())
    return {
        b.getScalar(type.elementType, 0).broadcast({0}),
        b.getScalar(b.ops.getI64Type(), 0).broadcast({0, type.getRank() + 1}),
        type};
  List elements, rows;
  Dim start;
  for (Tensor item : items) {
    elements.push_back(item.flatten());
    rows.push_back(describe(item, start).unsqueeze(0));
    start = start + elements.back().getDim(0);
  }
  return {concat(elements, 0), concat(rows, 0), type};
}

//===----------------------------------------------------------------------===//
// Slices
//===----------------------------------------------------------------------===//

static Dim countParts(const Slices &slices) {
  return slices.sizes
             ? slices.sizes.getDim(0)
             : Dim::ceilDiv(slices.whole.getDim(slices.axis), slices.step);
}

static bool areEven(const Slices &slices) {
  return !slices.sizes &&
         countParts(slices) * slices.step == slices.whole.getDim(slices.axis);
}

static Tensor readPart(const Slices &slices, const Dim &index) {
  const auto &[whole, axis, sizes, starts, step, dropsAxis] = slices;
  GraphBuilder &b = whole.getBuilder();
  if (dropsAxis)
    return whole.at(axis, index);
  if (sizes)
    return whole.slice(axis, b.readSize(starts.at(0, index), "a start"),
                       b.readSize(sizes.at(0, index), "a size"));
  Dim start = index * step, rest = whole.getDim(axis) - start;
  return whole.slice(axis, start,
                     areEven(slices) ? step : Dim::min(step, rest));
}

//===----------------------------------------------------------------------===//
// Packed sequences
//===----------------------------------------------------------------------===//

namespace {
/// Where an item lies among the elements.
struct Place {
  Dim start;
  Shape shape;
};
} // namespace

static Place findItem(const Packed &packed, const Dim &index) {
  GraphBuilder &b = packed.table.getBuilder();
  auto readColumn = [&](size_t column) {
    Dim size =
        b.readSize(packed.table.at(0, index).at(0, Dim(column)), "a size");
    b.noteDimensions(size);
    return size;
  };
  Shape shape;
  for (auto [axis, size] : llvm::enumerate(packed.type.sizes))
    shape.push_back(size ? *size : readColumn(axis + 1));
  bool mayDiffer = llvm::is_contained(packed.type.sizes, std::nullopt);
  return {mayDiffer ? readColumn(0) : index * Dim::product(shape), shape};
}

static Tensor dropFront(Tensor x, const Dim &count) {
  return x.slice(0, count, x.getDim(0) - count);
}

/// The rows of a table from `first` on, for items that have moved.
static Tensor moveRows(const Packed &packed, const Dim &first,
                       const Dim &distance) {
  Shape change(packed.type.getRank() + 1);
  change[0] = distance;
  return dropFront(packed.table, first) +
         packed.table.getBuilder().getSizes(change);
}

/// A loop that does only this with a sequence never copies it.
static Packed appendItem(const Packed &packed, Tensor item) {
  const auto &[elements, table, type] = packed;
  return {elements.apply<AppendOp>(item.flatten()),
          table.apply<AppendOp>(describe(item, elements.getDim(0))), type};
}

/// `packed` with its last item moved forward to `index`.
static Packed moveLastItem(const Packed &packed, const Dim &index) {
  const auto &[elements, table, type] = packed;
  Dim last = table.getDim(0) - 1;
  Dim to = findItem(packed, index).start, from = findItem(packed, last).start;
  Tensor item = dropFront(elements, from);
  return {
      concat({elements.slice(0, 0, to), item, elements.slice(0, to, from - to)},
             0),
      concat(
          {table.slice(0, 0, index), moveRows(packed, last, to - from),
           moveRows(packed, index, item.getDim(0)).slice(0, 0, last - index)},
          0),
      type};
}

static Packed eraseItem(const Packed &packed, const Dim &index) {
  const auto &[elements, table, type] = packed;
  auto [start, shape] = findItem(packed, index);
  Dim count = Dim::product(shape);
  return {
      concat({elements.slice(0, 0, start), dropFront(elements, start + count)},
             0),
      concat({table.slice(0, 0, index), moveRows(packed, index + 1, -count)},
             0),
      type};
}

static Dim reduceSizes(const Packed &packed, int64_t axis, ReduceKind kind) {
  GraphBuilder &b = packed.table.getBuilder();
  Dim size = b.readSize(packed.table.at(1, axis + 1).reduce(kind), "a size");
  b.noteDimensions(size);
  return size;
}

/// The size along `axis`, which all items must share.
static Dim getCommonSize(const Packed &packed, int64_t axis) {
  if (const std::optional<Dim> &known = packed.type.sizes[axis])
    return *known;
  Dim least = reduceSizes(packed, axis, ReduceKind::Min);
  packed.table.getBuilder().check(
      least, Equal, reduceSizes(packed, axis, ReduceKind::Max),
      "the items of the sequence have sizes {0} and {1} where they must agree");
  return least;
}

/// The elements as a tensor of `rows`, then the items' axes from `first` on.
static Tensor unpack(const Packed &packed, const Dim &rows, int64_t first) {
  Shape shape{rows};
  for (int64_t axis : llvm::seq(first, packed.type.getRank()))
    shape.push_back(getCommonSize(packed, axis));
  return packed.elements.reshape(shape);
}

//===----------------------------------------------------------------------===//
// Any form
//===----------------------------------------------------------------------===//

Dim Sequence::getLength() const {
  if (const auto *list = std::get_if<List>(&form))
    return std::ssize(*list);
  if (const auto *slices = std::get_if<Slices>(&form))
    return countParts(*slices);
  return std::get<Packed>(form).table.getDim(0);
}

std::optional<List> Sequence::getList() const {
  if (const auto *list = std::get_if<List>(&form))
    return *list;
  if (std::holds_alternative<Packed>(form) || !canBeListed(getLength()))
    return std::nullopt;
  return llvm::map_to_vector(llvm::seq(getLength().getStaticSize()),
                             [&](int64_t index) { return read(index); });
}

std::optional<ItemType> Sequence::getItemType() const {
  if (const auto *packed = std::get_if<Packed>(&form))
    return packed->type;
  if (const auto *slices = std::get_if<Slices>(&form)) {
    ItemType type = onnx::getItemType(slices->whole);
    auto *size = type.sizes.begin() + slices->axis;
    *size = areEven(*slices) ? std::optional(slices->step) : std::nullopt;
    if (slices->dropsAxis)
      type.sizes.erase(size);
    return type;
  }
  const List &list = std::get<List>(form);
  if (list.empty())
    return std::nullopt;
  ItemType type = onnx::getItemType(list.front());
  for (Tensor item : list)
    type.meet(b, onnx::getItemType(item));
  return type;
}

Packed Sequence::pack(const ItemType &type) const {
  if (const auto *packed = std::get_if<Packed>(&form))
    return {packed->elements, packed->table, type};
  if (std::optional<List> list = getList())
    return packList(b, *list, type);
  return map(llvm::identity()).pack(type);
}

Sequence Sequence::withLength(const Dim &length) const {
  const auto *packed = std::get_if<Packed>(&form);
  if (!packed)
    return *this;
  return {b, Packed{packed->elements, packed->table.reshape(0, 1, length),
                    packed->type}};
}

/// Counts a position from the start, and checks that it is at most `last`. Null
/// if it never is, which in a branch or loop fails only a run that gets there.
std::optional<Dim> Sequence::locate(const Dim &position,
                                    const Dim &last) const {
  Dim length = getLength();
  b.noteDimensions(length);
  if (!b.isAtMost(0, position))
    b.checkIfReached(-length, AtMost, position,
                     "position {1} is before the sequence's first, {0}");
  if (!b.isAtMost(position, last))
    b.checkIfReached(position, AtMost, last,
                     "position {0} is beyond the sequence's last, {1}");
  Dim index = b.ifLess(position, 0, position + length, position);
  if (b.failed() || index.isAtMost(-1) || (last + 1).isAtMost(index) ||
      last == -1)
    return std::nullopt;
  return index;
}

Tensor Sequence::read(const Dim &index) const {
  if (const auto *slices = std::get_if<Slices>(&form))
    return readPart(*slices, index);
  if (const auto *packed = std::get_if<Packed>(&form)) {
    auto [start, shape] = findItem(*packed, index);
    return packed->elements.slice(0, start, Dim::product(shape)).reshape(shape);
  }
  const List &list = std::get<List>(form);
  if (index.isConstant())
    return list[index.getStaticSize()];
  return getItemType() && !b.failed() ? choose(b, list, index) : Tensor(b);
}

Tensor Sequence::at(const Dim &position) const {
  if (std::optional<Dim> index = locate(position, getLength() - 1))
    return read(*index);
  // No run gets past the check, so any tensor of the right type will do.
  std::optional<ItemType> type = getItemType();
  if (!b.require(type.has_value(),
                 "reading a sequence that starts empty is not supported "
                 "before an item is inserted; start it with an item"))
    return {b};
  return b.getScalar(type->elementType, 0)
      .broadcast(llvm::map_to_vector(
          type->sizes, [](const auto &size) { return size.value_or(1); }));
}

Sequence Sequence::insert(const Dim &position, Tensor item) const {
  std::optional<Dim> index =
      position == getLength() ? position : locate(position, getLength());
  if (!index)
    return *this;
  if (auto list = index->isConstant() ? getList() : std::nullopt) {
    list->insert(list->begin() + index->getStaticSize(), item);
    return {b, *list};
  }
  ItemType type = getItemType().value_or(onnx::getItemType(item));
  type.meet(b, onnx::getItemType(item));
  Packed longer = appendItem(pack(type), item);
  return {b, *index == getLength() ? longer : moveLastItem(longer, *index)};
}

Sequence Sequence::erase(const Dim &position) const {
  std::optional<Dim> index = locate(position, getLength() - 1);
  if (!index)
    return *this;
  if (auto list = index->isConstant() ? getList() : std::nullopt) {
    list->erase(list->begin() + index->getStaticSize());
    return {b, *list};
  }
  std::optional<ItemType> type = getItemType();
  return type ? Sequence(b, eraseItem(pack(*type), *index)) : *this;
}

Sequence Sequence::map(function_ref<Tensor(Tensor)> change) const {
  Data mapped = generateSequences(b, getLength(), 1, [&](const Dim &index) {
    return List{change(read(index))};
  });
  return mapped.empty() ? Sequence(b) : *mapped.front().sequence;
}

Tensor Sequence::concat(int64_t axis) const {
  const auto *slices = std::get_if<Slices>(&form);
  if (slices && !slices->dropsAxis && slices->axis == axis)
    return slices->whole;
  if (std::optional<List> list = getList()) {
    // An empty item adds nothing, and exporters are careless with its shape.
    List filled = llvm::filter_to_vector(
        *list, [&](Tensor item) { return item.getDim(axis) != 0; });
    return composite::concat(filled.empty() ? *list : filled, axis);
  }
  ItemType type = getItemType().value_or(ItemType());
  if (type.sizes[axis])
    return stack(axis).merge(axis, 2);
  if (axis > 0)
    return map([&](Tensor item) { return item.moveAxis(axis, 0); })
        .concat(0)
        .moveAxis(0, axis);
  Packed packed = pack(type);
  return unpack(packed, reduceSizes(packed, 0, ReduceKind::Sum), 1);
}

Tensor Sequence::stack(int64_t axis) const {
  const auto *slices = std::get_if<Slices>(&form);
  if (slices && areEven(*slices)) {
    Shape parts{getLength(), slices->step};
    parts.pop_back_n(slices->dropsAxis);
    return slices->whole.reshape(slices->axis, 1, parts)
        .moveAxis(slices->axis, axis);
  }
  if (std::optional<List> list = getList()) {
    for (Tensor &item : *list)
      item = item.unsqueeze(axis);
    return composite::concat(*list, axis);
  }
  Packed packed = pack(getItemType().value_or(ItemType()));
  return unpack(packed, getLength(), 0).moveAxis(0, axis);
}

Data generateSequences(
    GraphBuilder &b, const Dim &length, size_t count,
    function_ref<SmallVector<Tensor>(const Dim &)> getItems) {
  auto addItems = [&](const Dim &index, ArrayRef<Datum> sequences) {
    Step step{Data(sequences)};
    for (auto [state, item] : llvm::zip(step.states, getItems(index)))
      state = state.sequence->append(item);
    return step;
  };
  b.noteDimensions(length);
  return buildLoopOfData(b, length, Data(count, Sequence(b)), addItems);
}

} // namespace kiln::onnx

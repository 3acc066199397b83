// ONNX's sequences of tensors, in terms of tensors.
//
// A sequence takes the cheapest of three forms that can hold it. A `List` and
// `Slices` exist only in the importer. Only a `Packed` one, whose length a
// branch or loop decides, is stored when the model runs.

#pragma once

#include "Datum.h"

#include <optional>
#include <variant>

namespace kiln::onnx {

/// What all the items of a sequence have in common.
struct ItemType {
  Type elementType;
  /// Null where the items may differ.
  SmallVector<std::optional<Dim>, 4> sizes;

  bool operator==(const ItemType &) const = default;
  int64_t getRank() const { return std::ssize(sizes); }
  /// Forgets the sizes that `other` does not share.
  void meet(GraphBuilder &b, const ItemType &other);
};

ItemType getItemType(Tensor item);

/// An immutable value. As with `Tensor`, any step is safe after a failure.
class Sequence {
public:
  using List = SmallVector<Tensor>;

  /// Consecutive parts of `whole` along `axis`.
  struct Slices {
    Tensor whole;
    int64_t axis;
    /// The size and start of each part. If they are null, parts have the size
    /// `step`, and the last what is left.
    Tensor sizes, starts;
    Dim step = 1;
    /// For a `step` of 1: whether the parts lack the axis.
    bool dropsAxis = false;
  };

  /// The elements of the items, end to end, and a table with a row for each
  /// item: where it starts, then its shape. For items of shapes [2, 3] and
  /// [1, 4], there are 10 elements and the table is [[0, 2, 3], [6, 1, 4]].
  struct Packed {
    Tensor elements, table;
    ItemType type;
  };

  Sequence(GraphBuilder &b, std::variant<List, Slices, Packed> form = {})
      : b(b), form(std::move(form)) {}

  Dim getLength() const;
  /// The items, if they can be listed when compiling.
  std::optional<List> getList() const;
  /// Null for an empty list.
  std::optional<ItemType> getItemType() const;
  /// `type` must hold for all items.
  Packed pack(const ItemType &type) const;
  /// The same sequence, where the caller can tell its length.
  Sequence withLength(const Dim &length) const;

  /// A negative position counts from the end.
  Tensor at(const Dim &position) const;
  Sequence insert(const Dim &position, Tensor item) const;
  Sequence erase(const Dim &position) const;
  Sequence append(Tensor item) const { return insert(getLength(), item); }

  Tensor concat(int64_t axis) const;
  /// Joins the items along a new axis.
  Tensor stack(int64_t axis) const;

private:
  std::optional<Dim> locate(const Dim &position, const Dim &last) const;
  Tensor read(const Dim &index) const;
  Sequence map(function_ref<Tensor(Tensor)> change) const;

  GraphBuilder &b;
  std::variant<List, Slices, Packed> form;
};

/// Whether a length is known, and short enough to build ops for each item.
bool canBeListed(const Dim &length);

/// Builds a loop that makes `count` sequences of `length` items. `getItems`
/// gives the item that each has at an index.
Data generateSequences(GraphBuilder &b, const Dim &length, size_t count,
                       function_ref<SmallVector<Tensor>(const Dim &)> getItems);

} // namespace kiln::onnx

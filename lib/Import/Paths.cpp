// Carries sequences and optionals across the edge of a branch or loop, which
// only tensors can cross.
//
// All paths that meet must spell a datum in the same tensors. The spelling
// starts as the cheapest that suits the first path. When a later path needs a
// more general one, the branch or loop is dropped and built again.

#include "Paths.h"
#include "Sequence.h"

namespace kiln::onnx {

/// Forgets the sizes that have no meaning in `region`, being computed inside.
static ItemType seenFrom(Region *region, ItemType type) {
  for (std::optional<Dim> &size : type.sizes) {
    bool isVisible = true;
    size.value_or(0).substitute([&](DimSymbol symbol) {
      isVisible &= symbol.value.getParentRegion()->isAncestor(region);
      return Dim(symbol);
    });
    if (!isVisible)
      size.reset();
  }
  return type;
}

namespace {
/// How one datum is spelled: whether it has an element, if that is open, and
/// then a tensor, the items of a list, or the two tensors of a packed sequence.
struct Spelling {
  enum Kind : uint8_t { Nothing, OneTensor, List, Packed };

  bool operator==(const Spelling &) const = default;

  /// Becomes general enough for `datum` too.
  void admit(GraphBuilder &b, const Datum &datum, Region *outside) {
    isOptional |= datum.isOptional();
    if (!b.require(kind == OneTensor ? !datum.sequence
                                     : kind == Nothing || !datum.tensor,
                   "a value is a tensor on one path and a sequence on another"))
      return;
    if (datum.tensor && kind == Nothing) {
      kind = OneTensor;
      type = seenFrom(outside, getItemType(Tensor(b, datum.tensor)));
    }
    if (datum.sequence)
      admitLength(datum.sequence->getList());
    // An empty list stands in for a sequence that is not there.
    if (kind == List && isOptional)
      admitLength(Sequence::List());
    if (kind != Packed || !datum.sequence)
      return;
    if (std::optional<ItemType> items = datum.sequence->getItemType()) {
      if (type)
        items->meet(b, *type);
      type = seenFrom(outside, *items);
    }
  }

  void admitLength(const std::optional<Sequence::List> &list) {
    if (list && kind == Nothing) {
      kind = List;
      length = list->size();
    } else if (!list || list->size() != length) {
      kind = Packed;
    }
  }

  void write(GraphBuilder &b, const Datum &datum,
             SmallVectorImpl<Tensor> &tensors) const {
    if (isOptional && kind != Nothing)
      tensors.push_back(b.getSizes(datum.hasElement));
    Sequence sequence = datum.sequence ? *datum.sequence : Sequence(b);
    if (kind == OneTensor) {
      tensors.push_back(datum.tensor ? Tensor(b, datum.tensor) : fill(b));
    } else if (kind == List) {
      tensors.append(sequence.getList().value_or(Sequence::List()));
    } else if (kind == Packed && type) {
      Sequence::Packed packed = sequence.pack(*type);
      tensors.append({packed.elements, packed.table});
    }
  }

  /// Stands in for a tensor that is not there.
  Tensor fill(GraphBuilder &b) const {
    const auto &[elementType, sizes] = type.value_or(ItemType());
    return b.getScalar(elementType, 0)
        .broadcast(llvm::map_to_vector(
            sizes, [](const auto &size) { return size.value_or(0); }));
  }

  /// Takes the datum off the front of `tensors`.
  Datum read(GraphBuilder &b, ArrayRef<Tensor> &tensors) const {
    Dim hasElement = kind == Nothing ? 0
                     : isOptional
                         ? b.readSize(tensors.consume_front(), "a flag")
                         : 1;
    Datum datum;
    if (kind == OneTensor) {
      datum = tensors.consume_front();
    } else if (kind == List) {
      datum = Sequence(b, Sequence::List(tensors.take_front(length)));
      tensors = tensors.drop_front(length);
    } else if (kind == Packed && type) {
      datum = Sequence(b, Sequence::Packed{tensors[0], tensors[1], *type});
      tensors = tensors.drop_front(2);
    }
    datum.hasElement = hasElement;
    return datum;
  }

  Kind kind = Nothing;
  bool isOptional = false;
  /// Of a list.
  size_t length = 0;
  /// Of a packed sequence's items, or of the first tensor that was admitted.
  std::optional<ItemType> type;
};

/// The place where the paths through one branch or loop meet.
class Junction {
public:
  explicit Junction(GraphBuilder &b)
      : b(b), outside(b.ops.getInsertionBlock()->getParent()) {}

  /// Repeats `build`, which sends the data of each path, until all paths agree.
  Data settle(function_ref<SmallVector<Tensor>()> build) {
    while (true) {
      isFirstPath = true;
      SmallVector<Tensor> results = build();
      if (!outdated)
        return receive(results);
      b.takeFailure();
      b.discard(std::exchange(outdated, nullptr));
    }
  }

  SmallVector<Tensor> send(ArrayRef<Datum> data) {
    if (spellings.empty() && isFirstPath)
      spellings.resize(data.size());
    if (!b.require(data.size() == spellings.size(),
                   "the branches differ in their number of outputs"))
      return {};
    auto earlier = spellings;
    for (auto [spelling, datum] : llvm::zip_equal(spellings, data))
      spelling.admit(b, datum, outside);
    if (!std::exchange(isFirstPath, false) && spellings != earlier &&
        !b.failed()) {
      outdated = b.ops.getInsertionBlock()->getParentOp();
      b.fail("the paths disagree");
    }
    SmallVector<Tensor> tensors;
    for (auto [spelling, datum] : llvm::zip_equal(spellings, data))
      if (!b.failed())
        spelling.write(b, datum, tensors);
    return tensors;
  }

  /// The data that `tensors` spell, then any further tensors.
  Data receive(ArrayRef<Tensor> tensors) const {
    if (b.failed())
      return {};
    Data data;
    for (const Spelling &spelling : spellings)
      data.push_back(spelling.read(b, tensors));
    data.append(tensors.begin(), tensors.end());
    return data;
  }

private:
  GraphBuilder &b;
  Region *outside;
  SmallVector<Spelling, 0> spellings;
  bool isFirstPath = true;
  /// The unfinished op that was built with spellings that have since changed.
  Operation *outdated = nullptr;
};
} // namespace

Data buildIfOfData(GraphBuilder &b, const Dim &condition,
                   function_ref<Data(bool holds)> branch,
                   function_ref<void()> onOtherRanks) {
  if (condition.isConstant())
    return branch(condition != 0);
  Junction junction(b);
  return junction.settle([&] {
    return buildIf(
        b, condition, [&](bool holds) { return junction.send(branch(holds)); },
        onOtherRanks);
  });
}

/// How many items a step adds to a sequence, if that is a constant.
static std::optional<int64_t> getGrowth(const Datum &before,
                                        const Datum &after) {
  if (!before.sequence || !after.sequence || before.isOptional())
    return std::nullopt;
  return (after.sequence->getLength() - before.sequence->getLength())
      .getConstant();
}

Data buildLoopOfData(GraphBuilder &b, const Dim &limit, ArrayRef<Datum> states,
                     function_ref<Step(const Dim &, ArrayRef<Datum>)> body,
                     const Dim &starts) {
  if (limit == 1 && starts == 1) {
    Step only = body(0, states);
    for (Tensor item : only.items)
      only.states.push_back(item.unsqueeze(0));
    return b.failed() ? Data() : only.states;
  }
  Junction junction(b);
  SmallVector<std::optional<int64_t>> growths;
  bool endsEarly = true;
  auto iterate = [&](const Dim &number, ArrayRef<Tensor> tensors) -> Iteration {
    Data current = junction.receive(tensors);
    Step step = b.failed() ? Step() : body(number, current);
    endsEarly = starts != 1 || step.goesOn != 1;
    growths.clear();
    for (auto [before, after] : llvm::zip(current, step.states))
      growths.push_back(getGrowth(before, after));
    return {junction.send(step.states), step.items, step.goesOn};
  };
  Data results = junction.settle([&] {
    return buildLoop(b, limit, junction.send(states), iterate, starts);
  });
  if (endsEarly)
    return results;
  Dim trips = b.isAtMost(0, limit) ? limit : Dim::max(limit, 0);
  for (auto [result, initial, growth] : llvm::zip(results, states, growths))
    if (growth && initial.sequence && !result.isOptional())
      result = result.sequence->withLength(initial.sequence->getLength() +
                                           trips * *growth);
  return results;
}

} // namespace kiln::onnx

// Imports the operators on sequences and optionals.

#include "Operators.h"
#include "Sequence.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/LongSums.h"

namespace kiln::onnx {

using enum ShapeConstraint::Relation;

//===----------------------------------------------------------------------===//
// Sequences
//===----------------------------------------------------------------------===//

static Sequence getSequence(Node &node, GraphBuilder &b) {
  Datum input = node.getDatum(0);
  return b.require(input.sequence && !input.isOptional(),
                   "input 1 must be a sequence")
             ? *input.sequence
             : Sequence(b);
}

static Dim readPosition(Tensor position) {
  return position.getBuilder().readSize(position.reshape({}), "the position");
}

static void importSequenceEmpty(Node &node, GraphBuilder &b) {
  node.ignore({"dtype"});
  node.setOutput(Sequence(b));
}

static void importSequenceConstruct(Node &node, GraphBuilder &b) {
  node.setOutput(Sequence(b, node.getInputs()));
}

static void importSequenceLength(Node &node, GraphBuilder &b) {
  Dim length = getSequence(node, b).getLength();
  b.noteDimensions(length);
  node.setOutput(b.getSizes(length).reshape({}));
}

static void importSequenceAt(Node &node, GraphBuilder &b) {
  node.setOutput(getSequence(node, b).at(readPosition(node.getInput(1))));
}

static void importSequenceInsert(Node &node, GraphBuilder &b) {
  Sequence sequence = getSequence(node, b);
  Tensor item = node.getInput(1), position = node.getOptional(2);
  node.setOutput(position ? sequence.insert(readPosition(position), item)
                          : sequence.append(item));
}

static void importSequenceErase(Node &node, GraphBuilder &b) {
  Tensor position = node.getOptional(1);
  node.setOutput(
      getSequence(node, b).erase(position ? readPosition(position) : -1));
}

static Sequence splitBySizes(Tensor x, int64_t axis, Tensor sizes) {
  GraphBuilder &b = x.getBuilder();
  constexpr StringLiteral kOtherTotal =
      "the parts add up to {0} but the dimension has size {1}";
  if (!b.require(sizes.getRank() == 1, "split must be a scalar or a list"))
    return {b};
  // PyTorch writes `repeat_interleave` with a list of ones, and relies on each
  // part's size being known.
  if (auto filled = sizes.getValue().getDefiningOp<BroadcastOp>();
      filled && getSplatValue(filled->getOperand(0)) == 1) {
    b.check(sizes.getDim(0), Equal, x.getDim(axis), kOtherTotal);
    return {b, Sequence::Slices{x, axis, b, b}};
  }
  if (canBeListed(sizes.getDim(0))) {
    Sequence::List parts;
    Dim start;
    for (const Dim &size : b.readSizes(sizes, "split")) {
      parts.push_back(x.slice(axis, start, size));
      start = start + size;
      // As the size of a tensor, a long sum comes back as a symbol.
      if (isLongSum(start))
        start = b.getIota(start).getDim(0);
    }
    b.check(start, Equal, x.getDim(axis), kOtherTotal);
    return {b, parts};
  }
  sizes = sizes.cast(b.ops.getI64Type());
  b.check(b.readSize(sizes.reduce(ReduceKind::Sum), "split"), Equal,
          x.getDim(axis), kOtherTotal);
  Tensor starts = b.create<ScanOp>(ReduceKind::Sum, sizes, 0) - sizes;
  return {b, Sequence::Slices{x, axis, sizes, starts}};
}

static void importSplitToSequence(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0), split = node.getOptional(1);
  int64_t axis = node.getAxis(0, x.getRank());
  bool keepsAxis = node.getFlag("keepdims", true);
  if (b.failed())
    return;
  if (split.getRank() > 0)
    return node.setOutput(splitBySizes(x, axis, split));
  Dim step = split ? b.readSize(split, "split") : 1;
  b.check(1, AtMost, step, "split is {1}, but must be positive");
  // The standard ignores keepdims beside `split`, but PyTorch writes `unbind`
  // with a split of 1, and ONNX Runtime drops the axis.
  node.setOutput(
      Sequence(b, Sequence::Slices{x, axis, b, b, Dim::max(step, 1),
                                   /*dropsAxis=*/!keepsAxis && step == 1}));
}

static void importConcatFromSequence(Node &node, GraphBuilder &b) {
  Sequence sequence = getSequence(node, b);
  bool stacks = node.getFlag("new_axis");
  b.check(1, AtMost, sequence.getLength(), "the sequence is empty");
  if (b.failed())
    return;
  int64_t rank = sequence.at(0).getRank();
  int64_t axis = node.getAxis(std::nullopt, stacks ? rank + 1 : rank);
  if (!b.failed())
    node.setOutput(stacks ? sequence.stack(axis) : sequence.concat(axis));
}

static void importSequenceMap(Node &node, GraphBuilder &b) {
  Sequence first = getSequence(node, b);
  Dim length = first.getLength();
  node.ignore({"body"});
  Data inputs = node.getDataFrom(0);
  for (const Datum &input : inputs)
    if (input.sequence)
      b.check(input.sequence->getLength(), Equal, length,
              "the sequences have lengths {0} and {1}");
  auto getItems = [&](const Dim &index) {
    Data arguments = inputs;
    for (Datum &argument : arguments)
      if (argument.sequence)
        argument = argument.sequence->at(index);
    Data items = node.importSubgraph("body", arguments);
    b.require(items.size() == node.getNumOutputs(),
              "the node and its body differ in their number of outputs");
    return expectTensors(b, items, "an output of the body");
  };
  if (!first.getList())
    return node.setOutputs(
        generateSequences(b, length, node.getNumOutputs(), getItems));
  SmallVector<Sequence::List> lists(node.getNumOutputs());
  for (int64_t index : llvm::seq(length.getStaticSize()))
    for (auto [list, item] : llvm::zip(lists, getItems(index)))
      list.push_back(item);
  for (auto [index, list] : llvm::enumerate(lists))
    node.setOutput(Sequence(b, list), index);
}

//===----------------------------------------------------------------------===//
// Optionals
//===----------------------------------------------------------------------===//

static void importOptional(Node &node, GraphBuilder &) {
  node.ignore({"type"});
  Datum optional = node.getDatum(0);
  if (!optional)
    optional.hasElement = 0;
  node.setOutput(optional);
}

static void importOptionalHasElement(Node &node, GraphBuilder &b) {
  Datum optional = node.getDatum(0);
  node.setOutput(b.getSizes(optional ? optional.hasElement : 0)
                     .reshape({})
                     .cast(b.ops.getI1Type()));
}

static void importOptionalGetElement(Node &node, GraphBuilder &b) {
  constexpr StringLiteral kEmpty = "the optional has no element";
  Datum element = node.getDatum(0);
  b.require(element.tensor || element.sequence, kEmpty);
  if (element.isOptional())
    b.checkIfReached(std::exchange(element.hasElement, 1), Equal, 1, kEmpty);
  node.setOutput(element);
}

Family getContainerOperators() {
  static constexpr Operator operators[] = {
      {"ConcatFromSequence", 11, importConcatFromSequence},
      {"Optional", 15, importOptional},
      {"OptionalGetElement", 15, importOptionalGetElement},
      {"OptionalHasElement", 15, importOptionalHasElement},
      {"SequenceAt", 11, importSequenceAt},
      {"SequenceConstruct", 11, importSequenceConstruct},
      {"SequenceEmpty", 11, importSequenceEmpty},
      {"SequenceErase", 11, importSequenceErase},
      {"SequenceInsert", 11, importSequenceInsert},
      {"SequenceLength", 11, importSequenceLength},
      {"SequenceMap", 17, importSequenceMap},
      {"SplitToSequence", 11, importSplitToSequence},
  };
  return {"Sequences and optionals", operators};
}

} // namespace kiln::onnx

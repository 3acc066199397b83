// Imports If, Loop and Scan.

#include "Operators.h"
#include "Paths.h"
#include "kiln/Import/onnx.pb.h"

#include "llvm/Support/FormatVariadic.h"

namespace kiln::onnx {

using llvm::formatv;
using enum ShapeConstraint::Relation;

static Dim readCondition(Tensor condition) {
  GraphBuilder &b = condition.getBuilder();
  b.require(condition.isBool(), "the condition must be a boolean");
  // A condition whose shape is only known at run time must have one element.
  return b.readSize(condition.reshape({}), "the condition");
}

//===----------------------------------------------------------------------===//
// If
//===----------------------------------------------------------------------===//

static void importIf(Node &node, GraphBuilder &b) {
  const StringRef names[] = {"then_branch", "else_branch"};
  node.ignore(names);
  Tensor condition = node.getInput(0);
  Fork fork{condition.getValue(), readCondition(condition), b.loc};
  Operation *draft = nullptr;
  auto branch = [&](bool holds) {
    draft = b.ops.getInsertionBlock()->getParentOp();
    return node.importSubgraph(names[!holds], {});
  };
  // This fails, and names what would settle the rank if later nodes do not.
  Forks &forks = node.getForks();
  auto refuseRanks = [&] {
    forks.found = fork;
    b.readInt(condition, "the condition of branches that differ in rank");
  };
  node.setOutputs(buildIfOfData(b, forks.resolve(fork), branch, refuseRanks));
  if (forks.found)
    b.discard(draft);
}

//===----------------------------------------------------------------------===//
// Loops
//===----------------------------------------------------------------------===//

/// Splits the outputs of a body into `count` states and the items after them.
static Step splitOutputs(GraphBuilder &b, ArrayRef<Datum> outputs,
                         size_t count) {
  if (!b.require(outputs.size() >= count, "the body has too few outputs"))
    return {};
  return {Data(outputs.take_front(count)),
          expectTensors(b, outputs.drop_front(count), "a scan output")};
}

/// A scalar, as a list of one if that is how the body declares its input.
static Tensor asDeclared(Tensor scalar, const proto::GraphProto *body,
                         int input) {
  bool isList = body && input < body->input_size() &&
                body->input(input).type().tensor_type().shape().dim_size() > 0;
  return scalar.reshape(Shape(isList ? 1 : 0, 1));
}

static void importLoop(Node &node, GraphBuilder &b) {
  Tensor count = node.getOptional(0), condition = node.getOptional(1);
  Dim limit =
      count ? b.readSize(count.reshape({}), "the trip count") : INT64_MAX;
  Dim starts = condition ? readCondition(condition) : 1;
  const proto::GraphProto *graph = node.getGraph("body");
  auto body = [&](const Dim &number, ArrayRef<Datum> states) -> Step {
    Data arguments{asDeclared(b.getSizes(number), graph, 0),
                   asDeclared(b.getScalar(b.ops.getI1Type(), 1), graph, 1)};
    llvm::append_range(arguments, states);
    Data outputs = node.importSubgraph("body", arguments);
    if (!b.require(!outputs.empty(), "the body has no outputs"))
      return {};
    Step next = splitOutputs(b, ArrayRef(outputs).drop_front(), states.size());
    next.goesOn = readCondition(expectTensor(b, outputs[0], "the condition"));
    return next;
  };
  node.setOutputs(buildLoopOfData(b, limit, node.getDataFrom(2), body, starts));
}

/// Runs `body` on the states and one element of each of `sequences`.
static SmallVector<Tensor>
scan(GraphBuilder &b, ArrayRef<Tensor> states, ArrayRef<Tensor> sequences,
     function_ref<SmallVector<Tensor>(ArrayRef<Tensor>)> body) {
  Dim length = sequences.front().getDim(0);
  b.noteDimensions(length);
  for (Tensor sequence : sequences)
    b.check(sequence.getDim(0), Equal, length,
            "the inputs to scan have lengths {0} and {1}");
  return buildLoop(
      b, length, states, [&](const Dim &number, ArrayRef<Tensor> current) {
        SmallVector<Tensor> arguments(current);
        for (Tensor sequence : sequences)
          arguments.push_back(sequence.at(0, number));
        SmallVector<Tensor> outputs = body(arguments);
        Step next = splitOutputs(b, llvm::to_vector_of<Datum, 0>(outputs),
                                 current.size());
        return Iteration{expectTensors(b, next.states, "a state"), next.items};
      });
}

/// An attribute with one entry for each of `count` tensors, or zeros.
static Ints readEach(Node &node, GraphBuilder &b, StringRef attribute,
                     size_t count) {
  Ints values = node.getInts(attribute, Ints(count));
  b.require(values.size() == count,
            formatv("{0} must have {1} entries", attribute, count));
  values.resize(count);
  return values;
}

static SmallVector<Tensor> scanBody(Node &node, GraphBuilder &b,
                                    ArrayRef<Tensor> inputs, size_t count) {
  SmallVector<Tensor> sequences(inputs.take_back(count));
  StringRef directions =
      node.getOpset() < 9 ? "directions" : "scan_input_directions";
  for (auto [sequence, axis, isReversed] :
       llvm::zip_equal(sequences, readEach(node, b, "scan_input_axes", count),
                       readEach(node, b, directions, count))) {
    sequence = sequence.moveAxis(normalizeAxis(b, axis, sequence.getRank()), 0);
    sequence = isReversed ? reverse(sequence, 0) : sequence;
  }
  ArrayRef<Tensor> states = inputs.drop_back(count);
  SmallVector<Tensor> results =
      scan(b, states, sequences, [&](ArrayRef<Tensor> arguments) {
        return expectTensors(b, node.importSubgraph("body", Data(arguments)),
                             "an output of the body");
      });
  if (b.failed())
    return {};
  auto stacks = MutableArrayRef(results).drop_front(states.size());
  for (auto [stack, axis, isReversed] : llvm::zip_equal(
           stacks, readEach(node, b, "scan_output_axes", stacks.size()),
           readEach(node, b, "scan_output_directions", stacks.size()))) {
    stack = isReversed ? reverse(stack, 0) : stack;
    stack = stack.moveAxis(0, normalizeAxis(b, axis, stack.getRank()));
  }
  return results;
}

static void importScan(Node &node, GraphBuilder &b) {
  // Opset 8 scans each element of a batch on its own.
  bool hasBatch = node.getOpset() < 9;
  SmallVector<Tensor> inputs =
      expectTensors(b, node.getDataFrom(hasBatch ? 1 : 0), "an input");
  int64_t count = node.getInt("num_scan_inputs");
  if (!b.require(count >= 1 && count <= std::ssize(inputs),
                 "num_scan_inputs is out of range"))
    return;
  auto scanOne = [&](ArrayRef<Tensor> tensors) {
    return scanBody(node, b, tensors, count);
  };
  node.setOutputs(llvm::to_vector_of<Datum, 0>(
      hasBatch ? scan(b, {}, inputs, scanOne) : scanOne(inputs)));
}

Family getControlFlowOperators() {
  static constexpr Operator operators[] = {
      {"If", 7, importIf,
       "the rank of a model's output [cannot "
       "vary](onnx.md#branches-that-differ-in-rank)"},
      {"Loop", 7, importLoop, "a state may change its sizes, but not its rank"},
      {"Scan", 8, importScan, "no `sequence_lens`"},
  };
  return {"Control flow", operators};
}

} // namespace kiln::onnx

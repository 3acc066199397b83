// Follows the narrow types through a graph. Their tensors hold bytes, so only
// the operators that are listed here may see them.

#include "Graph.h"
#include "kiln/Composite/Narrow.h"
#include "kiln/Import/onnx.pb.h"

#include "llvm/Support/FormatVariadic.h"

namespace kiln::onnx {

using llvm::formatv;

/// These only move the elements of their inputs, whatever those mean.
constexpr StringRef kMovers[] = {
    "Concat",    "DepthToSpace",   "Dropout",       "Expand",   "Flatten",
    "Gather",    "GatherElements", "GatherND",      "Identity", "Pad",
    "Reshape",   "Shape",          "Size",          "Slice",    "SpaceToDepth",
    "Split",     "Squeeze",        "TensorScatter", "Tile",     "Transpose",
    "Unsqueeze", "Where"};
/// These ask for their inputs' types, or hand them to a subgraph.
constexpr StringRef kReaders[] = {
    "BitCast", "Cast",  "CastLike", "DequantizeLinear", "GatherBlockQuantized",
    "IsInf",   "IsNaN", "Loop",     "QLinearMatMul",    "QuantizeLinear",
    "Scan"};

Type Node::getNarrowType(size_t index) const {
  const Scope::Binding *binding =
      index < inputs.size() && !source.input(index).empty()
          ? scope.lookup(source.input(index))
          : nullptr;
  return binding ? binding->narrow : Type();
}

Type Node::getType(size_t index) {
  Type container = getOptional(index).getElementType();
  Type narrow = getNarrowType(index);
  return narrow ? narrow : container;
}

Tensor Node::getNumbers(size_t index) {
  return decode(getInput(index), getType(index));
}

void Node::setOutputAs(Tensor tensor, Type type) {
  setOutput(tensor);
  if (isNarrow(type))
    narrowOutputs[0] = type;
}

void Node::checkNarrowInputs() {
  if (llvm::is_contained(kMovers, getOpType()) ||
      llvm::is_contained(kReaders, getOpType()))
    return;
  for (auto [index, input] : llvm::enumerate(source.input()))
    if (Type narrow = getNarrowType(index))
      builder.fail(formatv("input '{0}' holds {1}, which is not supported "
                           "here; cast or dequantise it first",
                           input, narrow));
}

void Node::moveNarrowType() {
  auto types = llvm::map_range(llvm::seq(inputs.size()), [&](size_t index) {
    return getNarrowType(index);
  });
  auto first = llvm::find_if(types, llvm::identity());
  if (first == types.end() || !llvm::is_contained(kMovers, getOpType()))
    return;
  Type narrow = *first;
  auto isHeldAlike = [&](const Datum &datum) {
    return Tensor(builder, datum.tensor).getElementType() ==
           getContainer(narrow);
  };
  for (auto [index, input] : llvm::enumerate(inputs))
    if (isHeldAlike(input) && getType(index) != narrow)
      builder.fail(formatv("the inputs hold both {0} and {1}; cast them first",
                           narrow, getType(index)));
  for (auto [index, output] : llvm::enumerate(outputs))
    if (isHeldAlike(output))
      narrowOutputs[index] = narrow;
}

void Node::passNarrowTypes(const proto::GraphProto &graph, Scope &inner) const {
  size_t index = inputs.size();
  for (const proto::ValueInfoProto &input : llvm::reverse(graph.input()))
    if (index > 0)
      inner.names[input.name()].narrow = getNarrowType(--index);
}

void Node::takeNarrowTypes(const proto::GraphProto &graph, const Scope &inner) {
  // A loop's body first gives its condition.
  size_t skipped = getOpType() == "Loop" && graph.output_size() > 0 ? 1 : 0;
  for (auto [index, output] :
       llvm::enumerate(llvm::drop_begin(graph.output(), skipped))) {
    const Scope::Binding *binding = inner.lookup(output.name());
    Type narrow = binding ? binding->narrow : Type();
    builder.require(
        narrowOutputs.try_emplace(index, narrow).first->second == narrow,
        formatv("the subgraphs differ in the type of output {0}", index + 1));
  }
}

} // namespace kiln::onnx

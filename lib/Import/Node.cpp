// Gives an operator's importer checked access to its node.

#include "Graph.h"
#include "kiln/Composite/NarrowTypes.h"
#include "kiln/Import/onnx.pb.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

namespace kiln::onnx {

using llvm::formatv;
using proto::AttributeProto;

Node::Node(const proto::NodeProto &source, const Scope &scope,
           GraphImporter &importer)
    : source(source), scope(scope), importer(importer),
      builder(importer.builder), name(source.name()),
      inputs(source.input_size()), outputs(source.output_size()),
      readInputs(source.input_size()) {
  if (name.empty())
    name = hasOutput(0) ? source.output(0) : source.op_type();
  if (scope.caller)
    name = scope.caller->name + "/" + name;
  for (const AttributeProto &attribute : source.attribute()) {
    Attribute given{&attribute, &importer};
    if (scope.caller && !attribute.ref_attr_name().empty())
      given = scope.caller->attributes.lookup(attribute.ref_attr_name());
    if (given.value)
      attributes[attribute.name()] = {given.value, given.owner};
  }
}

StringRef Node::getOpType() const { return source.op_type(); }

StringRef Node::getDomain() const {
  return source.domain() == "ai.onnx" ? "" : StringRef(source.domain());
}

int64_t Node::getOpset() const { return scope.opsets.lookup(getDomain()); }

//===----------------------------------------------------------------------===//
// Inputs and outputs
//===----------------------------------------------------------------------===//

bool Node::bindInputs() {
  bool isComplete = true;
  for (auto [input, inputName] : llvm::zip_equal(inputs, source.input())) {
    if (inputName.empty())
      continue;
    const Scope::Binding *binding = scope.lookup(inputName);
    if (binding && binding->value)
      input = binding->value;
    else if (binding && binding->isOmitted)
      continue;
    else if (!binding)
      builder.fail("no earlier node produces its input '" + inputName + "'");
    else if (!binding->problem.empty())
      builder.fail("input '" + inputName + "': " + binding->problem);
    isComplete &= static_cast<bool>(input);
  }
  return isComplete;
}

Datum Node::getDatum(size_t index) {
  if (index >= inputs.size())
    return {};
  readInputs.set(index);
  return inputs[index];
}

Data Node::getDataFrom(size_t first) {
  Data data;
  for (size_t index = first; index < inputs.size(); ++index) {
    data.push_back(getDatum(index));
    builder.require(static_cast<bool>(data.back()),
                    formatv("input {0} is missing", index + 1));
  }
  return data;
}

Tensor Node::getOptional(size_t index) {
  return expectTensor(builder, getDatum(index), "input " + Twine(index + 1));
}

Tensor Node::getInput(size_t index) {
  Tensor input = getOptional(index);
  builder.require(static_cast<bool>(input),
                  formatv("input {0} is missing", index + 1));
  return input;
}

Tensor Node::getFloatInput(size_t index) {
  Tensor input = getInput(index);
  builder.require(input.isFloat(),
                  formatv("input {0} must hold floats, not {1}; cast it first",
                          index + 1, input.getElementType()));
  return input;
}

SmallVector<Tensor> Node::getInputs() {
  return llvm::map_to_vector(llvm::seq(std::max<size_t>(inputs.size(), 1)),
                             [&](size_t index) { return getInput(index); });
}

bool Node::hasOutput(size_t index) const {
  return index < outputs.size() && !source.output(index).empty();
}

void Node::setOutput(const Datum &datum, size_t index) {
  if (index < outputs.size())
    outputs[index] = datum;
}

void Node::setOutputs(ArrayRef<Datum> data) {
  builder.require(outputs.size() <= data.size(),
                  "the node has more outputs than its subgraph");
  for (auto [index, datum] : llvm::enumerate(data))
    setOutput(datum, index);
}

void Node::refuseLeftovers() {
  for (const AttributeProto &attribute : source.attribute())
    builder.require(!has(attribute.name()) ||
                        attributes[attribute.name()].isRead,
                    "attribute '" + attribute.name() + "' is not supported");
  for (auto [index, input] : llvm::enumerate(inputs))
    builder.require(!input || readInputs[index],
                    formatv("input {0} is not supported", index + 1));
  for (auto [index, output] : llvm::enumerate(outputs))
    builder.require(output || !hasOutput(index),
                    formatv("output {0} is not supported", index + 1));
}

//===----------------------------------------------------------------------===//
// Attributes
//===----------------------------------------------------------------------===//

const AttributeProto *Node::read(StringRef attribute, int type,
                                 bool isRequired) {
  auto found = attributes.find(attribute);
  if (found == attributes.end()) {
    builder.require(!isRequired, "attribute '" + attribute + "' is missing");
    return nullptr;
  }
  found->second.isRead = true;
  if (found->second.value->type() == type)
    return found->second.value;
  builder.fail("attribute '" + attribute + "' must have the type " +
               StringRef(AttributeProto::AttributeType_Name(type)).lower());
  return nullptr;
}

void Node::ignore(ArrayRef<StringRef> names) {
  for (StringRef attribute : names)
    if (has(attribute))
      attributes[attribute].isRead = true;
}

int64_t Node::getInt(StringRef attribute, std::optional<int64_t> fallback) {
  const auto *found = read(attribute, AttributeProto::INT, !fallback);
  return found ? found->i() : fallback.value_or(0);
}

bool Node::getFlag(StringRef attribute, bool fallback) {
  return getInt(attribute, fallback) != 0;
}

double Node::getFloat(StringRef attribute, std::optional<float> fallback) {
  const auto *found = read(attribute, AttributeProto::FLOAT, !fallback);
  return found ? found->f() : fallback.value_or(0);
}

StringRef Node::getString(StringRef attribute) {
  const auto *found = read(attribute, AttributeProto::STRING, true);
  return found ? found->s() : StringRef();
}

StringRef Node::getChoice(StringRef attribute, ArrayRef<StringRef> choices) {
  StringRef choice = has(attribute) ? getString(attribute) : choices.front();
  if (llvm::is_contained(choices, choice))
    return choice;
  builder.fail(formatv("{0} \"{1}\" is not supported; use one of: {2}",
                       attribute, choice, llvm::join(choices, ", ")));
  return choices.front();
}

Ints Node::getInts(StringRef attribute, ArrayRef<int64_t> fallback) {
  const auto *found = read(attribute, AttributeProto::INTS, false);
  return found ? Ints(found->ints().begin(), found->ints().end())
               : Ints(fallback);
}

SmallVector<float> Node::getFloats(StringRef attribute) {
  const auto *found = read(attribute, AttributeProto::FLOATS, true);
  return found ? llvm::to_vector(found->floats()) : SmallVector<float>();
}

SmallVector<StringRef> Node::getStrings(StringRef attribute) {
  const auto *found = read(attribute, AttributeProto::STRINGS, false);
  return found ? llvm::to_vector_of<StringRef>(found->strings())
               : SmallVector<StringRef>();
}

Tensor Node::getTensor(StringRef attribute) {
  const auto *found = read(attribute, AttributeProto::TENSOR, true);
  if (!found)
    return {builder};
  if (Type narrow = onnx::getNarrowType(found->t().data_type(),
                                        builder.ops.getContext())) {
    builder.require(getOpType().starts_with("Constant"),
                    formatv("element type {0} is not supported", narrow));
    narrowOutputs[0] = narrow;
  }
  llvm::Expected<ElementsAttr> value =
      attributes[attribute].owner->file.read(found->t());
  if (value)
    return builder.getConstant(*value);
  builder.fail("attribute '" + attribute +
               "': " + llvm::toString(value.takeError()));
  return {builder};
}

Type Node::getElementType(StringRef attribute, Type fallback) {
  Type type = getAnyType(attribute, fallback);
  if (!isNarrow(type))
    return type;
  builder.fail(formatv("element type {0} is not supported", type));
  return builder.ops.getF32Type();
}

Type Node::getAnyType(StringRef attribute, Type fallback) {
  int64_t code = fallback ? getInt(attribute, 0) : getInt(attribute);
  if (fallback && code == proto::TensorProto::UNDEFINED)
    return fallback;
  llvm::Expected<Type> type =
      onnx::getElementType(code, builder.ops.getContext());
  if (type)
    return *type;
  builder.fail(llvm::toString(type.takeError()));
  return builder.ops.getF32Type();
}

int64_t Node::getAxis(std::optional<int64_t> fallback, int64_t rank) {
  return normalizeAxis(builder, getInt("axis", fallback), rank);
}

Tensor Node::getList(StringRef attribute, int64_t opset, size_t index) {
  if (getOpset() >= opset)
    return getOptional(index);
  if (!has(attribute))
    return {builder};
  return builder.getSizes(llvm::to_vector_of<Dim>(getInts(attribute)));
}

const proto::GraphProto *Node::getGraph(StringRef attribute) {
  const auto *found = read(attribute, AttributeProto::GRAPH, true);
  return found ? &found->g() : nullptr;
}

Data Node::importSubgraph(StringRef attribute, ArrayRef<Datum> arguments) {
  const proto::GraphProto *graph = getGraph(attribute);
  if (!graph ||
      !builder.require(importer.hasRoom(),
                       "the model's loops are nested too deeply") ||
      !builder.require(
          graph->input_size() == std::ssize(arguments),
          formatv("{0} must have {1} inputs", attribute, arguments.size())))
    return {};
  Scope inner{.parent = &scope, .caller = scope.caller, .opsets = scope.opsets};
  for (auto [input, argument] : llvm::zip_equal(graph->input(), arguments))
    inner.names[input.name()] = {argument};
  passNarrowTypes(*graph, inner);
  Data results = attributes[attribute].owner->importGraph(*graph, inner);
  takeNarrowTypes(*graph, inner);
  // The node that failed has reported why.
  builder.require(llvm::all_of(results, std::mem_fn(&Datum::operator bool)),
                  "");
  return results;
}

int64_t normalizeAxis(GraphBuilder &builder, int64_t axis, int64_t rank) {
  if (!builder.require(
          -rank <= axis && axis < rank,
          formatv("axis {0} is out of range for rank {1}", axis, rank)))
    return 0;
  return axis < 0 ? axis + rank : axis;
}

Ints normalizeAxes(GraphBuilder &builder, ArrayRef<int64_t> axes,
                   int64_t rank) {
  Ints result;
  for (int64_t axis : axes) {
    axis = normalizeAxis(builder, axis, rank);
    if (!builder.require(!llvm::is_contained(result, axis),
                         formatv("axis {0} is listed twice", axis)))
      return {};
    result.push_back(axis);
  }
  return result;
}

} // namespace kiln::onnx

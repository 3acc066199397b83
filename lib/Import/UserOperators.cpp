// Hands a node's inputs and attributes to the user's function for it, which is
// inlined.

#include "UserOperators.h"
#include "kiln/Composite/Calls.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Import/onnx.pb.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

#include <set>

namespace kiln::onnx {

using llvm::createStringError;
using llvm::formatv;
using proto::AttributeProto;
namespace json = llvm::json;

UserOperators::UserOperators(GraphImporter &importer,
                             const ImportOptions &options)
    : importer(importer), b(importer.builder), options(options) {}

bool UserOperators::defines(StringRef name) const {
  return options.definitions && options.definitions->contains(name.str());
}

//===----------------------------------------------------------------------===//
// Before the import
//===----------------------------------------------------------------------===//

template <typename Nodes>
static void listOperators(const Nodes &nodes, std::set<std::string> &names) {
  for (const proto::NodeProto &node : nodes) {
    bool isStandard = node.domain().empty() || node.domain() == "ai.onnx";
    names.insert((isStandard ? "" : node.domain() + ".") + node.op_type());
    for (const AttributeProto &attribute : node.attribute())
      listOperators(attribute.g().node(), names);
  }
}

llvm::Error UserOperators::open(Definition::OnnxFunction &source,
                                Library &library) {
  ImportOptions reading;
  reading.folder = source.folder;
  reading.readFile = options.readFile;
  library.file = std::make_unique<ModelFile>(std::move(source.model), reading,
                                             b.ops.getContext());
  if (llvm::Error error = library.file->parse())
    return error;
  library.importer = std::make_unique<GraphImporter>(*library.file, b);
  SmallVector<StringRef> names;
  for (const auto &function : library.file->getModel().functions()) {
    if (function.name() == source.name) {
      library.function = &function;
      return llvm::Error::success();
    }
    names.push_back(function.name());
  }
  return createStringError(
      "the file has no function '" + source.name + "'" +
      (names.empty() ? "" : "; it has: " + llvm::join(names, ", ")));
}

llvm::Error UserOperators::prepare() {
  if (!options.definitions || options.definitions->empty())
    return llvm::Error::success();
  const proto::ModelProto &model = importer.file.getModel();
  std::set<std::string> used;
  listOperators(model.graph().node(), used);
  for (const proto::FunctionProto &function : model.functions())
    listOperators(function.node(), used);

  for (auto &[name, definition] : *options.definitions) {
    // A name that was requested is that of an operator, a space and a node.
    if (!used.contains(name) && !used.contains(name.substr(0, name.find(" {"))))
      return createStringError(
          "a definition is given for '" + name +
          "', but the model's operators are: " + llvm::join(used, ", "));
    if (llvm::Error error = definition.onnx
                                ? open(*definition.onnx, libraries[name])
                                : llvm::Error::success())
      return createStringError("operator '" + name +
                               "': " + llvm::toString(std::move(error)));
  }
  return llvm::Error::success();
}

//===----------------------------------------------------------------------===//
// Nodes
//===----------------------------------------------------------------------===//

void UserOperators::callOnnx(const Library &library, Node &node) {
  const proto::FunctionProto &function = *library.function;
  for (StringRef name : node.attributes.keys())
    b.require(llvm::is_contained(function.attribute(), name) ||
                  llvm::any_of(function.attribute_proto(),
                               [&](auto &each) { return each.name() == name; }),
              "its function has no attribute '" + name + "'");
  library.importer->inlineFunction(function, node);
  importer.nodeCount += std::exchange(library.importer->nodeCount, 0);
  importer.failures.append(std::exchange(library.importer->failures, {}));
}

static Argument readAttribute(Node &node, GraphBuilder &b, StringRef name,
                              int type) {
  auto asNumber = [&](Tensor value) {
    return Argument{.name = name.str(), .value = value, .isNumber = true};
  };
  switch (type) {
  case AttributeProto::INT:
    return asNumber(b.getSizes(Dim(node.getInt(name))).reshape({}));
  case AttributeProto::INTS:
    return asNumber(b.getSizes(llvm::to_vector_of<Dim>(node.getInts(name))));
  case AttributeProto::FLOAT:
    return asNumber(b.getScalar(b.ops.getF32Type(), node.getFloat(name)));
  case AttributeProto::FLOATS:
    return asNumber(b.getFloats(node.getFloats(name)));
  case AttributeProto::TENSOR:
    return {name.str(), node.getTensor(name)};
  case AttributeProto::STRING:
    return {name.str(), b, node.getString(name)};
  default:
    b.fail("attribute '" + name + "' can be passed only to an ONNX function");
    return {name.str(), b};
  }
}

/// A function that was made for this very node has its attributes built in, and
/// lacks the inputs that it omits.
void UserOperators::callMlir(ModuleOp module, Node &node, bool isGeneric) {
  SmallVector<Argument, 0> arguments;
  bool isInPlace = true;
  for (size_t index : llvm::seq(node.getNumInputs())) {
    if (Tensor input = node.getOptional(index))
      arguments.push_back({.name = "input" + std::to_string(index),
                           .value = input,
                           .isPositional = isInPlace});
    else if (isGeneric)
      isInPlace = false;
  }
  if (isGeneric)
    for (const auto &[name, attribute] : node.attributes)
      arguments.push_back(
          readAttribute(node, b, name, attribute.value->type()));
  SmallVector<Tensor> results =
      inlineCall(b, getEntryPoints(module), arguments);
  b.require(results.size() >= node.getNumOutputs(),
            formatv("the node has {0} outputs, but its function gives {1}",
                    node.getNumOutputs(), results.size()));
  for (auto [index, result] : llvm::enumerate(results))
    node.setOutput(result, index);
}

/// JSON has no infinities, so a float is an object that holds its digits.
static json::Value toJson(float number) {
  return json::Object{{"=float", formatv("{0:e17}", double{number}).str()}};
}
static json::Value toJson(int64_t number) { return number; }
static json::Value toJson(const std::string &text) {
  return json::isUTF8(text) ? text : json::fixUTF8(text);
}

static std::optional<json::Value> toJson(const AttributeProto &attribute) {
  auto toList = [](const auto &items) {
    return json::Array(
        llvm::map_range(items, [](const auto &item) { return toJson(item); }));
  };
  switch (attribute.type()) {
  case AttributeProto::INT:
    return toJson(attribute.i());
  case AttributeProto::INTS:
    return toList(attribute.ints());
  case AttributeProto::FLOAT:
    return toJson(attribute.f());
  case AttributeProto::FLOATS:
    return toList(attribute.floats());
  case AttributeProto::STRING:
    return toJson(attribute.s());
  case AttributeProto::STRINGS:
    return toList(attribute.strings());
  default:
    return std::nullopt;
  }
}

/// The operator's name, then all that a function may depend on, as in
/// `Mish {"attributes":{"beta":2},"inputs":[["f32",["d0",8]],null]}`.
std::string UserOperators::describe(StringRef name, Node &node) {
  json::Array inputs;
  Shape symbols;
  for (size_t index : llvm::seq(node.getNumInputs())) {
    Tensor input = node.getOptional(index);
    json::Array shape;
    for (const Dim &size : input.getShape()) {
      if (!size.isConstant() && !llvm::is_contained(symbols, size))
        symbols.push_back(size);
      size_t symbol = llvm::find(symbols, size) - symbols.begin();
      shape.push_back(size.isConstant()
                          ? json::Value(size.getStaticSize())
                          : json::Value("d" + std::to_string(symbol)));
    }
    std::string type = formatv("{0}", input.getElementType());
    inputs.push_back(input ? json::Value(json::Array{type, std::move(shape)})
                           : nullptr);
  }
  json::Object attributes;
  for (const auto &[key, attribute] : node.attributes) {
    if (std::optional<json::Value> value = toJson(*attribute.value))
      attributes[json::fixUTF8(key)] = std::move(*value);
    else
      b.fail("attribute '" + key + "' cannot be passed to a Python function");
  }
  return formatv("{0} {1}", name,
                 json::Value(json::Object{{"attributes", std::move(attributes)},
                                          {"inputs", std::move(inputs)}}));
}

void UserOperators::import(StringRef name, Node &node) {
  const Definitions &definitions = *options.definitions;
  const Definition &definition = definitions.at(name.str());
  if (definition.onnx)
    return callOnnx(libraries[name], node);
  for (size_t index : llvm::seq(node.getNumInputs()))
    if (Type narrow = node.getNarrowType(index))
      return b.fail(formatv("only an ONNX function can take {0}", narrow));
  if (definition.functions)
    return callMlir(*definition.functions, node, /*isGeneric=*/true);
  std::string request = describe(name, node);
  auto made = definitions.find(request);
  if (b.require(made != definitions.end() && made->second.functions,
                kRequest + request))
    callMlir(*made->second.functions, node, /*isGeneric=*/false);
}

} // namespace kiln::onnx

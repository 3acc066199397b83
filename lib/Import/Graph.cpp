// Walks the nodes of a graph, hands each to its operator's importer, inlines
// the model's own functions, and collects what cannot be compiled.

#include "Graph.h"
#include "Operators.h"
#include "UserOperators.h"
#include "kiln/Import/onnx.pb.h"

#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/SaveAndRestore.h"

namespace kiln::onnx {

using llvm::formatv;

/// Functions that call each other twice over can describe endless work, and so
/// can nested loops, whose bodies may be imported more than once.
constexpr int64_t kMaxNodes = 4'000'000;
constexpr size_t kMaxCallDepth = 100;

const Scope::Binding *Scope::lookup(StringRef name) const {
  auto found = names.find(name);
  if (found != names.end())
    return &found->second;
  return parent ? parent->lookup(name) : nullptr;
}

template <typename Imports>
static void addOpsets(Scope &scope, const Imports &imports) {
  for (const proto::OperatorSetIdProto &opset : imports)
    scope.opsets[opset.domain() == "ai.onnx" ? "" : opset.domain()] =
        opset.version();
}

static std::string getQualifiedName(StringRef domain, StringRef name,
                                    StringRef overload = "") {
  return (domain + (domain.empty() ? "" : ".") + name +
          (overload.empty() ? "" : ":") + overload)
      .str();
}

GraphImporter::GraphImporter(ModelFile &file, GraphBuilder &builder)
    : file(file), builder(builder) {
  for (const Family &family : getFamilies())
    for (const Operator &entry : family.operators)
      operators[entry.name] = &entry;
  for (const proto::FunctionProto &function : file.getModel().functions())
    functions[getQualifiedName(function.domain(), function.name(),
                               function.overload())] = &function;
}

Scope GraphImporter::createMainScope() const {
  Scope scope;
  addOpsets(scope, file.getModel().opset_import());
  return scope;
}

static Export toExport(const proto::ValueInfoProto &output) {
  const proto::TypeProto::Tensor &type = output.type().tensor_type();
  if (!type.has_shape())
    return {output.name()};
  return {output.name(), type.shape().dim_size()};
}

Data GraphImporter::importGraph(const proto::GraphProto &graph, Scope &scope) {
  // Weights belong to no node.
  llvm::SaveAndRestore<Location> loc(builder.loc, builder.ops.getUnknownLoc());
  for (const proto::TensorProto &initializer : graph.initializer()) {
    Scope::Binding &binding = scope.names[initializer.name()];
    binding.narrow =
        getNarrowType(initializer.data_type(), builder.ops.getContext());
    if (llvm::Expected<ElementsAttr> value = file.read(initializer))
      binding.value = builder.getConstant(*value);
    else
      binding.problem = llvm::toString(value.takeError());
  }
  for (const proto::SparseTensorProto &sparse : graph.sparse_initializer())
    scope.names[sparse.values().name()].problem =
        "sparse tensors are not supported";

  importNodes({graph.node().data(), size_t(graph.node_size())}, scope,
              llvm::map_to_vector(graph.output(), toExport));

  Data outputs;
  for (const proto::ValueInfoProto &output : graph.output()) {
    const Scope::Binding *binding = scope.lookup(output.name());
    if (!binding || !binding->problem.empty())
      failures.push_back({output.name(), binding
                                             ? binding->problem
                                             : "no node produces this output"});
    outputs.push_back(binding ? binding->value : Datum());
  }
  return outputs;
}

bool GraphImporter::hasRoom() const { return nodeCount < kMaxNodes; }

const Operator *GraphImporter::findOperator(const Node &node) {
  std::string name = getQualifiedName(node.getDomain(), node.getOpType());
  const Operator *entry = operators.lookup(name);
  int64_t opset = node.getOpset();
  if (!entry)
    builder.fail(name +
                 " is not supported; define it with --operator or operators=");
  else if (opset < entry->since)
    builder.fail(formatv("{0} needs opset {1}, but the model uses {2}", name,
                         entry->since, opset));
  else if (opset > kNewestOpset)
    builder.fail(formatv("{0} is not supported in opset {1}", name, opset));
  return builder.failed() ? nullptr : entry;
}

void GraphImporter::importNode(const proto::NodeProto &source, Scope &scope) {
  Node node(source, scope, *this);
  llvm::SaveAndRestore<Location> loc(
      builder.loc, NameLoc::get(builder.ops.getStringAttr(node.getName())));
  ++nodeCount;

  // A node after a failed one has no inputs, but may be unsupported even so.
  const proto::FunctionProto *function = functions.lookup(
      getQualifiedName(source.domain(), source.op_type(), source.overload()));
  std::string type = getQualifiedName(node.getDomain(), node.getOpType());
  bool isUsers = userOperators && userOperators->defines(type);
  const Operator *entry = isUsers || function ? nullptr : findOperator(node);
  bool isKnown = isUsers || function || entry;
  if (isKnown && node.bindInputs()) {
    if (isUsers) {
      userOperators->import(type, node);
    } else if (function) {
      inlineFunction(*function, node);
    } else {
      node.checkNarrowInputs();
      entry->import(node, builder);
      node.moveNarrowType();
      node.refuseLeftovers();
    }
  }
  for (const std::string &name : source.output())
    builder.require(name.empty() || !scope.names.contains(name),
                    "its output '" + name + "' is already defined");

  std::optional<std::string> reason = builder.takeFailure();
  if (reason && !reason->empty())
    failures.push_back(
        {node.name, isKnown ? source.op_type() + ": " + *reason : *reason});
  for (auto [index, name, value] :
       llvm::enumerate(source.output(), node.outputs))
    if (!name.empty())
      scope.names[name] = {.value = reason ? Datum() : value,
                           .narrow = node.narrowOutputs.lookup(index)};
}

void GraphImporter::inlineFunction(const proto::FunctionProto &function,
                                   Node &call) {
  if (!builder.require(!llvm::is_contained(callStack, &function),
                       "the function calls itself") ||
      !builder.require(callStack.size() < kMaxCallDepth && hasRoom(),
                       "the model's functions expand too far") ||
      !builder.require(std::ssize(call.inputs) <= function.input_size() &&
                           std::ssize(call.outputs) <= function.output_size(),
                       "the function has too few inputs or outputs"))
    return;
  for (const proto::AttributeProto &fallback : function.attribute_proto())
    call.attributes.try_emplace(fallback.name(),
                                Node::Attribute{&fallback, this});

  Scope body{.caller = &call, .opsets = call.scope.opsets};
  addOpsets(body, function.opset_import());
  for (auto [index, name] : llvm::enumerate(function.input())) {
    Datum input = call.getDatum(index);
    body.names[name] = {.value = input,
                        .isOmitted = !input,
                        .narrow = call.getNarrowType(index)};
  }
  callStack.push_back(&function);
  importNodes({function.node().data(), size_t(function.node_size())}, body,
              llvm::map_to_vector(function.output(),
                                  [](StringRef name) { return Export{name}; }));
  callStack.pop_back();

  for (auto [index, output] : llvm::enumerate(call.outputs)) {
    const std::string &name = function.output(static_cast<int>(index));
    const Scope::Binding *binding = body.lookup(name);
    if (!builder.require(binding && !binding->isOmitted,
                         "no node produces its output '" + name + "'"))
      return;
    output = binding->value;
    call.narrowOutputs[index] = binding->narrow;
  }
}

llvm::Error GraphImporter::getFailures() const {
  if (failures.empty())
    return llvm::Error::success();
  // A name longer than this does not push the other lines' reasons along.
  constexpr size_t kMaxWidth = 100;
  size_t width = 0;
  for (const Failure &failure : failures)
    if (failure.node.size() <= kMaxWidth)
      width = std::max(width, failure.node.size());
  std::string message;
  llvm::raw_string_ostream out(message);
  out << failures.size() << " of " << std::max(nodeCount, std::ssize(failures))
      << " nodes cannot be compiled";
  for (const Failure &failure : failures)
    out << "\n  " << llvm::left_justify(failure.node, width) << "  "
        << failure.reason;
  return llvm::createStringError(message);
}

} // namespace kiln::onnx

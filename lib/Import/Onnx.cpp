// Turns an ONNX model's main graph, inputs and outputs into an entry point.

#include "kiln/Import/Onnx.h"
#include "UserOperators.h"
#include "kiln/Composite/Narrow.h"
#include "kiln/Composite/Random.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Import/SharedDims.h"
#include "kiln/Import/onnx.pb.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FormatVariadic.h"

#include <set>

namespace kiln {
namespace onnx {

using llvm::createStringError;
using llvm::Error;
using llvm::Expected;
using llvm::formatv;

constexpr llvm::StringLiteral kOnlyTensors =
    "only tensors are supported as a model's inputs and outputs; keep "
    "sequences and optionals inside the graph";

namespace {
/// A dimension of an input: a size, or else a name, which may be empty.
struct InputDim {
  int64_t size = ShapedType::kDynamic;
  StringRef name = {};
};
} // namespace

static InputDim toInputDim(const proto::TensorShapeProto::Dimension &dim) {
  // Some exporters spell an unknown size as -1, or give all of them one name.
  if (dim.has_dim_value() && dim.dim_value() >= 0)
    return {dim.dim_value()};
  return {.name = dim.dim_param() == "?" ? "" : StringRef(dim.dim_param())};
}

static InputDim toInputDim(StringRef text) {
  int64_t size = 0;
  if (llvm::to_integer(text, size, 10))
    return {std::max<int64_t>(size, -1)};
  return {.name = text == "?" ? "" : text};
}

static SharedDims findSharedDims(const proto::GraphProto &graph,
                                 const ImportOptions &options) {
  SharedDims shared;
  for (const proto::ValueInfoProto &input : graph.input())
    for (auto [dim, given] : llvm::zip(input.type().tensor_type().shape().dim(),
                                       options.shapes.lookup(input.name())))
      shared.replace(toInputDim(dim).name, given);
  return shared;
}

static Expected<SmallVector<InputDim>>
getInputDims(const proto::ValueInfoProto &input, const ImportOptions &options,
             const SharedDims &shared) {
  const proto::TypeProto::Tensor &type = input.type().tensor_type();
  auto given = options.shapes.find(input.name());
  if (given == options.shapes.end()) {
    if (!type.has_shape())
      return createStringError(
          "the model does not give its rank; pass a shape");
    return llvm::map_to_vector(type.shape().dim(), [&](const auto &dim) {
      std::optional<StringRef> meaning = shared.lookup(toInputDim(dim).name);
      return meaning ? toInputDim(*meaning) : toInputDim(dim);
    });
  }
  if (type.has_shape() && type.shape().dim_size() != std::ssize(given->second))
    return createStringError(
        formatv("it has {0} dimensions, but the given shape has {1}",
                type.shape().dim_size(), given->second.size()));
  return llvm::map_to_vector(given->second,
                             [](StringRef dim) { return toInputDim(dim); });
}

static Error addArgument(func::FuncOp main, const proto::ValueInfoProto &input,
                         const ImportOptions &options,
                         const SharedDims &shared) {
  if (!input.type().has_tensor_type())
    return createStringError(kOnlyTensors);
  Builder builder(main.getContext());
  Expected<Type> elementType =
      getElementType(input.type().tensor_type().elem_type(), main.getContext());
  if (!elementType)
    return elementType.takeError();
  Expected<SmallVector<InputDim>> dims = getInputDims(input, options, shared);
  if (!dims)
    return dims.takeError();

  auto shape = llvm::map_to_vector(*dims, std::mem_fn(&InputDim::size));
  if (Error error = checkShape(llvm::map_to_vector(shape, [](int64_t size) {
        return ShapedType::isDynamic(size) ? 1 : size;
      })))
    return error;
  StringAttr name = builder.getStringAttr(input.name());
  NamedAttrList attributes;
  attributes.set(kNameAttr, name);
  if (isNarrow(*elementType))
    attributes.set(kNarrowAttr, TypeAttr::get(*elementType));
  if (ShapedType::isDynamicShape(shape))
    attributes.set(kDimsAttr, builder.getStrArrayAttr(llvm::map_to_vector(
                                  *dims, std::mem_fn(&InputDim::name))));
  (void)main.insertArgument(
      main.getNumArguments(),
      RankedTensorType::get(shape, getContainer(*elementType)),
      attributes.getDictionary(main.getContext()), NameLoc::get(name));
  return Error::success();
}

static Error addArguments(func::FuncOp main, const proto::GraphProto &graph,
                          const ImportOptions &options, Scope &scope,
                          GraphBuilder &builder) {
  // Older models list their weights among the inputs too.
  llvm::StringSet<> weights;
  for (const proto::TensorProto &initializer : graph.initializer())
    weights.insert(initializer.name());
  SharedDims shared = findSharedDims(graph, options);
  SmallVector<StringRef> names;
  for (const proto::ValueInfoProto &input : graph.input()) {
    if (weights.contains(input.name()))
      continue;
    if (input.name().empty() || scope.lookup(input.name()))
      return createStringError("each input needs a name of its own");
    if (Error error = addArgument(main, input, options, shared))
      return createStringError("input '" + input.name() +
                               "': " + llvm::toString(std::move(error)));
    Tensor argument(builder, main.getArguments().back());
    Type narrow = getNarrowType(input.type().tensor_type().elem_type(),
                                main.getContext());
    scope.names[input.name()] = {
        .value = (narrow ? fromBits(argument, narrow) : argument).getValue(),
        .narrow = narrow};
    names.push_back(input.name());
  }
  for (StringRef name : options.shapes.keys())
    if (!scope.lookup(name))
      return createStringError(
          "a shape is given for '" + name +
          "', but the model's inputs are: " + llvm::join(names, ", "));
  return Error::success();
}

static Error addResults(func::FuncOp main, const proto::GraphProto &graph,
                        ArrayRef<Datum> outputs, const Scope &scope,
                        GraphBuilder &builder) {
  llvm::StringSet<> names;
  SmallVector<Value> results;
  for (auto [output, datum] : llvm::zip_equal(graph.output(), outputs)) {
    if (!names.insert(output.name()).second)
      continue;
    if (!datum.isTensor())
      return createStringError("output '" + output.name() +
                               "': " + kOnlyTensors);
    Tensor tensor(builder, datum.tensor);
    std::optional<Type> declared = llvm::expectedToOptional(getElementType(
        output.type().tensor_type().elem_type(), main.getContext()));
    Type narrow = scope.lookup(output.name())->narrow;
    Type computed = narrow ? narrow : tensor.getElementType();
    if (declared && *declared != computed)
      return createStringError(
          formatv("output '{0}' is declared as {1} but computed as {2}",
                  output.name(), *declared, computed));
    NamedAttrList attributes;
    attributes.set(kNameAttr, builder.ops.getStringAttr(output.name()));
    if (narrow)
      attributes.set(kNarrowAttr, TypeAttr::get(narrow));
    results.push_back(
        (computed.isInteger() ? toBits(tensor, computed) : tensor).getValue());
    (void)main.insertResult(main.getNumResults(), results.back().getType(),
                            attributes.getDictionary(main.getContext()));
  }
  func::ReturnOp::create(builder.ops, main.getLoc(), results);
  return Error::success();
}

static void exposeTensors(func::FuncOp main, const proto::GraphProto &graph,
                          const Scope &scope) {
  Builder builder(main);
  Operation *terminator = main.front().getTerminator();
  SmallVector<DictionaryAttr> attributes;
  main.getAllResultAttrs(attributes);
  for (const proto::NodeProto &node : graph.node())
    for (const std::string &name : node.output()) {
      const Scope::Binding *binding = scope.lookup(name);
      if (!binding || !binding->value.isTensor())
        continue;
      terminator->insertOperands(terminator->getNumOperands(),
                                 binding->value.tensor);
      StringRef nodeName = node.name().empty() ? name : node.name();
      attributes.push_back(builder.getDictionaryAttr(
          {NamedAttribute(kNameAttr, builder.getStringAttr(name)),
           NamedAttribute(kNodeAttr, builder.getStringAttr(nodeName))}));
    }
  main.setType(builder.getFunctionType(main.getArgumentTypes(),
                                       terminator->getOperandTypes()));
  main.setAllResultAttrs(attributes);
}

/// Drops the tensors that only ever held sizes, and repeated size arithmetic.
static void removeLeftovers(func::FuncOp main) {
  SmallVector<Operation *> ops;
  main.getBody().walk<WalkOrder::PreOrder>(
      [&](Operation *op) { ops.push_back(op); });
  for (Operation *op : llvm::reverse(ops))
    if (isOpTriviallyDead(op))
      op->erase();
  IRRewriter rewriter(main.getContext());
  DominanceInfo dominance(main);
  eliminateCommonSubExpressions(rewriter, dominance, main);
}

/// An older opset will do for operators that have not changed since.
static Error checkOpset(const Scope &scope, int64_t oldest) {
  auto standard = scope.opsets.find("");
  if (scope.opsets.empty())
    return createStringError("the model does not name its opset");
  if (standard == scope.opsets.end() ||
      (standard->second >= oldest && standard->second <= kNewestOpset))
    return Error::success();
  return createStringError(
      formatv("the model uses opset {0}, but only {1} to {2} are supported; "
              "convert it with onnx.version_converter",
              standard->second, kOldestOpset, kNewestOpset));
}

static Error importModel(ModelFile &file, const ImportOptions &options,
                         ModuleOp module) {
  if (Error error = file.parse())
    return error;
  const proto::GraphProto &graph = file.getModel().graph();
  GraphBuilder builder(module.getContext());
  GraphImporter importer(file, builder);
  Scope scope = importer.createMainScope();
  if (Error error = checkOpset(scope, /*oldest=*/1))
    return error;
  if (graph.output().empty())
    return createStringError("the model has no outputs");
  UserOperators userOperators(importer, options);
  if (Error error = userOperators.prepare())
    return error;
  importer.userOperators = &userOperators;

  builder.ops.setInsertionPointToEnd(module.getBody());
  auto main = func::FuncOp::create(builder.ops, builder.loc, "main",
                                   builder.ops.getFunctionType({}, {}));
  builder.ops.setInsertionPointToEnd(main.addEntryBlock());
  if (Error error = addArguments(main, graph, options, scope, builder))
    return error;
  Data outputs = importer.importGraph(graph, scope);
  if (Error error = importer.getFailures())
    return llvm::joinErrors(checkOpset(scope, kOldestOpset), std::move(error));
  if (Error error = addResults(main, graph, outputs, scope, builder))
    return error;
  if (options.exposesTensors)
    exposeTensors(main, graph, scope);
  deriveKeys(module);
  removeLeftovers(main);
  return Error::success();
}

namespace {
/// Visits every tensor of a model, wherever it is nested.
struct LocationFinder {
  void visit(const proto::TensorProto &tensor) {
    for (const auto &entry : tensor.external_data())
      if (entry.key() == "location")
        locations.insert(entry.value());
  }
  void visit(const proto::SparseTensorProto &tensor) {
    visit(tensor.values());
    visit(tensor.indices());
  }
  void visit(const proto::AttributeProto &attribute) {
    visit(attribute.t());
    visit(attribute.sparse_tensor());
    visit(attribute.g());
    visitAll(attribute.tensors(), attribute.sparse_tensors(),
             attribute.graphs());
  }
  void visit(const proto::NodeProto &node) { visitAll(node.attribute()); }
  void visit(const proto::GraphProto &graph) {
    visitAll(graph.initializer(), graph.sparse_initializer(), graph.node());
  }
  void visit(const proto::FunctionProto &function) {
    visitAll(function.node(), function.attribute_proto());
  }
  template <typename... Lists>
  void visitAll(const Lists &...lists) {
    (llvm::for_each(lists, [&](const auto &item) { visit(item); }), ...);
  }

  std::set<std::string> locations;
};
} // namespace

} // namespace onnx

OwningOpRef<ModuleOp> importOnnx(std::unique_ptr<llvm::MemoryBuffer> model,
                                 MLIRContext *context,
                                 const ImportOptions &options) {
  context->loadDialect<KilnDialect, func::FuncDialect, scf::SCFDialect>();
  Location loc = UnknownLoc::get(context);
  OwningOpRef<ModuleOp> module = ModuleOp::create(loc);
  onnx::ModelFile file(std::move(model), options, context);
  if (llvm::Error error = onnx::importModel(file, options, *module)) {
    emitError(loc, llvm::toString(std::move(error)));
    return nullptr;
  }
  return module;
}

std::vector<std::string>
listExternalFiles(std::unique_ptr<llvm::MemoryBuffer> model) {
  onnx::ModelFile file(std::move(model), {}, /*context=*/nullptr);
  if (llvm::errorToBool(file.parse()))
    return {};
  onnx::LocationFinder finder;
  finder.visit(file.getModel().graph());
  finder.visitAll(file.getModel().functions());
  return {finder.locations.begin(), finder.locations.end()};
}

llvm::Expected<OnnxTensor>
readOnnxTensor(std::unique_ptr<llvm::MemoryBuffer> file, MLIRContext *context) {
  return onnx::ModelFile(std::move(file), {}, context).parseTensor();
}

} // namespace kiln

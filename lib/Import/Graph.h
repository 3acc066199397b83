// Imports a graph node by node. The same code serves the model's main graph,
// the bodies of its functions and the subgraphs of control flow.

#pragma once

#include "Datum.h"
#include "Forks.h"
#include "ModelFile.h"

#include "llvm/ADT/SmallBitVector.h"
#include "llvm/ADT/StringMap.h"

#include <string>

namespace kiln::onnx {

class Node;
class UserOperators;
struct Operator;

constexpr int64_t kOldestOpset = 7;
constexpr int64_t kNewestOpset = 29;

/// What the nodes of one graph or function body can see.
struct Scope {
  /// What a name stands for. Without a value, it has a `problem` for its users
  /// to report, or else it is the output of a node that has reported one.
  struct Binding {
    Datum value;
    std::string problem = {};
    /// An optional input that the call of a function leaves out.
    bool isOmitted = false;
    /// The narrow type that the tensor's bytes hold, if any.
    Type narrow = {};
  };

  /// The enclosing graph, whose names a subgraph can use.
  const Scope *parent = nullptr;
  /// In a function's body, the node that calls it.
  const Node *caller = nullptr;
  /// The version of each domain; the standard one is "".
  llvm::StringMap<int64_t> opsets = {};
  llvm::StringMap<Binding> names = {};

  const Binding *lookup(StringRef name) const;
};

class GraphImporter {
public:
  GraphImporter(ModelFile &file, GraphBuilder &builder);

  /// The scope of the main graph, for the caller to bind its inputs in.
  Scope createMainScope() const;
  /// Builds a graph's ops at the insertion point and returns its outputs. They
  /// are null where a node failed.
  Data importGraph(const proto::GraphProto &graph, Scope &scope);
  /// Lists every node so far that cannot be compiled.
  llvm::Error getFailures() const;

  /// Whether the work so far is within what any real model takes.
  bool hasRoom() const;

  ModelFile &file;
  GraphBuilder &builder;
  /// Takes the nodes whose operators the user has defined.
  UserOperators *userOperators = nullptr;
  Forks forks;

private:
  friend class ForkingImporter;
  friend class UserOperators;
  struct Failure {
    std::string node, reason;
  };

  /// `exports` are the names that are read afterwards.
  void importNodes(ArrayRef<const proto::NodeProto *> nodes, Scope &scope,
                   ArrayRef<Export> exports);
  void importNode(const proto::NodeProto &source, Scope &scope);
  void inlineFunction(const proto::FunctionProto &function, Node &call);
  const Operator *findOperator(const Node &node);

  llvm::StringMap<const Operator *> operators;
  llvm::StringMap<const proto::FunctionProto *> functions;
  SmallVector<const proto::FunctionProto *> callStack;
  SmallVector<Failure, 0> failures;
  int64_t nodeCount = 0;
};

/// One node, as the function that imports its operator sees it. Whatever that
/// function leaves unread or unset is refused, so that an attribute, input or
/// output that Kiln does not know can never be ignored silently.
class Node {
public:
  Node(const proto::NodeProto &source, const Scope &scope,
       GraphImporter &importer);

  StringRef getName() const { return name; }
  StringRef getOpType() const;
  StringRef getDomain() const;
  /// The version of the node's domain; 0 if the model does not import it.
  int64_t getOpset() const;
  Forks &getForks() const { return importer.forks; }

  size_t getNumInputs() const { return inputs.size(); }
  /// An input that must be there.
  Tensor getInput(size_t index);
  /// An input that must hold floats.
  Tensor getFloatInput(size_t index);
  /// An input that is null if the node omits it.
  Tensor getOptional(size_t index);
  SmallVector<Tensor> getInputs();
  /// An input that need not be a tensor. It is null if the node omits it.
  Datum getDatum(size_t index);
  /// The inputs from `first` on, all of which must be there.
  Data getDataFrom(size_t first);
  /// An input's element type in the model, which may be narrow.
  Type getType(size_t index);
  /// An input that must be there, decoded if it holds narrow floats.
  Tensor getNumbers(size_t index);

  size_t getNumOutputs() const { return outputs.size(); }
  bool hasOutput(size_t index) const;
  void setOutput(const Datum &datum, size_t index = 0);
  void setOutputs(ArrayRef<Datum> data);
  /// Sets the only output, whose elements stand for `type`.
  void setOutputAs(Tensor tensor, Type type);

  bool has(StringRef attribute) const { return attributes.contains(attribute); }
  /// Accepts attributes that cannot change the results.
  void ignore(ArrayRef<StringRef> names);
  /// An attribute without a fallback must be there.
  int64_t getInt(StringRef attribute, std::optional<int64_t> fallback = {});
  bool getFlag(StringRef attribute, bool fallback = false);
  double getFloat(StringRef attribute, std::optional<float> fallback = {});
  StringRef getString(StringRef attribute);
  /// A string that must be one of `choices`; the first is the default.
  StringRef getChoice(StringRef attribute, ArrayRef<StringRef> choices);
  Ints getInts(StringRef attribute, ArrayRef<int64_t> fallback = {});
  SmallVector<float> getFloats(StringRef attribute);
  SmallVector<StringRef> getStrings(StringRef attribute);
  Tensor getTensor(StringRef attribute);
  /// An attribute that holds a `TensorProto.DataType`.
  Type getElementType(StringRef attribute, Type fallback = {});
  /// The same, where the type may be narrow.
  Type getAnyType(StringRef attribute, Type fallback = {});
  /// The `axis` attribute, counted from the start.
  int64_t getAxis(std::optional<int64_t> fallback, int64_t rank);
  /// A list that is an attribute before `opset`, and input `index` from then.
  Tensor getList(StringRef attribute, int64_t opset, size_t index);
  /// A graph attribute; null after a failure.
  const proto::GraphProto *getGraph(StringRef attribute);
  /// Builds the ops of a graph attribute at the insertion point.
  Data importSubgraph(StringRef attribute, ArrayRef<Datum> arguments);

private:
  friend class GraphImporter;
  friend class UserOperators;
  struct Attribute {
    const proto::AttributeProto *value;
    /// The importer of the file that holds it.
    GraphImporter *owner;
    bool isRead = false;
  };

  /// Looks the inputs up, and says whether all of them have values.
  bool bindInputs();
  void refuseLeftovers();
  const proto::AttributeProto *read(StringRef attribute, int type,
                                    bool isRequired);

  /// Null for an input of an ordinary type.
  Type getNarrowType(size_t index) const;
  void checkNarrowInputs();
  /// Gives an operator that only moves elements the type of its inputs.
  void moveNarrowType();
  /// Matches a subgraph's last inputs with the node's, and so its outputs.
  void passNarrowTypes(const proto::GraphProto &graph, Scope &inner) const;
  void takeNarrowTypes(const proto::GraphProto &graph, const Scope &inner);

  const proto::NodeProto &source;
  const Scope &scope;
  GraphImporter &importer;
  GraphBuilder &builder;
  std::string name;
  llvm::StringMap<Attribute> attributes;
  Data inputs, outputs;
  llvm::SmallBitVector readInputs;
  llvm::SmallDenseMap<size_t, Type> narrowOutputs;
};

/// Counts an axis from the start; after a failure it is 0.
int64_t normalizeAxis(GraphBuilder &builder, int64_t axis, int64_t rank);
/// Counts axes from the start, in their order, and refuses repeats.
Ints normalizeAxes(GraphBuilder &builder, ArrayRef<int64_t> axes, int64_t rank);

} // namespace kiln::onnx

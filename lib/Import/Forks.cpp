// Imports a list of nodes, and moves those after a fork into its branches.

#include "Graph.h"
#include "Paths.h"
#include "kiln/Import/onnx.pb.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/SaveAndRestore.h"

namespace kiln::onnx {

using Nodes = MutableArrayRef<const proto::NodeProto *>;

/// Each fork inside another doubles the nodes.
constexpr int64_t kMaxCopies = 16;

Dim Forks::resolve(const Fork &fork) const {
  for (const auto &[earlier, holds] : taken)
    if (earlier.tensor == fork.tensor || earlier.condition == fork.condition)
      return holds;
  return fork.condition;
}

/// Adds the names that `node` reads, in its subgraphs too.
static void addReads(const proto::NodeProto &node, llvm::StringSet<> &names) {
  names.insert_range(node.input());
  for (const proto::AttributeProto &attribute : node.attribute()) {
    for (const proto::NodeProto &inner : attribute.g().node())
      addReads(inner, names);
    for (const proto::ValueInfoProto &output : attribute.g().output())
      names.insert(output.name());
  }
  names.erase("");
}

/// Moves the first node and those that depend on it to the end. Says if any
/// other comes before them now.
static bool putDependentsLast(Nodes nodes) {
  llvm::StringSet<> derived;
  SmallVector<const proto::NodeProto *> others, dependents;
  for (const proto::NodeProto *node : nodes) {
    llvm::StringSet<> reads;
    addReads(*node, reads);
    bool depends =
        dependents.empty() || llvm::any_of(reads.keys(), [&](StringRef name) {
          return derived.contains(name);
        });
    (depends ? dependents : others).push_back(node);
    if (depends)
      derived.insert_range(node->output());
  }
  llvm::copy(dependents, llvm::copy(others, nodes.begin()));
  return !others.empty();
}

/// The outputs of `nodes` that `later` nodes read, or that are `exports`.
static SmallVector<Export> findExports(Nodes nodes, Nodes later,
                                       ArrayRef<Export> exports) {
  llvm::StringMap<std::optional<int64_t>> wanted;
  llvm::StringSet<> reads;
  for (const proto::NodeProto *node : later)
    addReads(*node, reads);
  for (const Export &given : exports)
    wanted[given.name] = given.rank;
  SmallVector<Export> found;
  for (const proto::NodeProto *node : nodes)
    for (StringRef name : node->output())
      if (reads.contains(name) || wanted.contains(name))
        found.push_back({name, wanted.lookup(name)});
  return found;
}

/// Whether a condition comes from elements, rather than from shapes alone.
static bool readsElements(const Dim &condition) {
  llvm::SetVector<Value> sources;
  condition.substitute([&](DimSymbol symbol) {
    sources.insert(symbol.value);
    return Dim(symbol);
  });
  for (size_t i = 0; i < sources.size(); ++i) {
    Operation *op = sources[i].getDefiningOp();
    if (isa_and_present<tensor::ExtractOp>(op))
      return true;
    if (op && !isa<RankedTensorType>(sources[i].getType()))
      sources.insert_range(op->getOperands());
  }
  return false;
}

/// Whether later nodes would lose what they know of a value if it left a
/// branch: the elements of a list of sizes, for one.
static bool mustStayInside(const Scope::Binding &binding) {
  if (!binding.value.tensor)
    return false;
  RankedTensorType type = getTensorType(binding.value.tensor);
  return isa<IntegerType>(type.getElementType()) && type.hasStaticShape() &&
         type.getNumElements() <= kMaxRank;
}

class ForkingImporter {
public:
  /// `isWhole` says that the nodes end their graph, and are not just the part
  /// of it that a branch of an outer fork holds.
  ForkingImporter(GraphImporter &importer, Scope &scope,
                  ArrayRef<Export> exports, bool isWhole)
      : importer(importer), b(importer.builder), forks(importer.forks),
        scope(scope), exports(exports), isWhole(isWhole) {}

  /// False if these nodes end before the ranks of a fork agree, and more
  /// follow.
  bool run(ArrayRef<const proto::NodeProto *> given) {
    SmallVector<const proto::NodeProto *> list(given);
    llvm::SaveAndRestore restore(forks.taken);
    // Nodes that need not be in the branches go first. Two forks would let each
    // other pass for ever, so each does that once.
    llvm::SmallPtrSet<const proto::NodeProto *, 4> moved;
    for (Nodes nodes = list; !nodes.empty();) {
      size_t earlier = importer.failures.size();
      importer.importNode(*nodes.front(), scope);
      std::optional<Fork> fork = std::exchange(forks.found, std::nullopt);
      if (!fork || forks.copies == kMaxCopies) {
        nodes = nodes.drop_front();
        continue;
      }
      Failures refusal = takeFailures(earlier);
      for (StringRef name : nodes.front()->output())
        scope.names.erase(name);
      bool waits =
          moved.insert(nodes.front()).second && putDependentsLast(nodes);
      if (waits || importFork(*fork, nodes))
        continue;
      if (!isWhole)
        return false;
      importer.failures.append(refusal);
      for (StringRef name : nodes.consume_front()->output())
        scope.names[name] = {};
    }
    return true;
  }

private:
  using Failures = SmallVector<GraphImporter::Failure, 0>;

  /// What became of the nodes on one side of a fork.
  struct Side {
    Failures failures;
    bool hasDeclaredRanks = false;
    /// For each result, the narrow type that it holds, if any.
    SmallVector<Type> narrow = {};
  };

  Failures takeFailures(size_t earlier) {
    Failures taken(ArrayRef(importer.failures).drop_front(earlier));
    importer.failures.truncate(earlier);
    return taken;
  }

  /// `nodes` starts with the If. Either imports and drops the first few, or
  /// settles on a branch, or returns false.
  bool importFork(const Fork &fork, Nodes &nodes) {
    llvm::SaveAndRestore loc(b.loc, fork.loc);
    for (size_t count = 1; count < nodes.size() * 2 && importer.hasRoom();
         count *= 2) {
      Side sides[2];
      Nodes inside = nodes.take_front(count);
      if (tryBranches(fork, inside, nodes.drop_front(inside.size()), sides)) {
        nodes = nodes.drop_front(inside.size());
        return true;
      }
      const auto &[no, yes] = sides;
      if (!no.failures.empty() || !yes.failures.empty()) {
        bool holds = yes.failures.size() < no.failures.size();
        const auto &[node, reason] = sides[!holds].failures.front();
        settle(fork, holds,
               "node '" + Twine(node) + "' cannot take (" + reason + ")");
        return true;
      }
      // A caller can give the value of an input when compiling, and keep both.
      if (isWhole && inside.size() == nodes.size() &&
          no.hasDeclaredRanks != yes.hasDeclaredRanks &&
          !readsElements(fork.condition)) {
        settle(fork, yes.hasDeclaredRanks,
               "the outputs do not declare; compile the model with these "
               "inputs' shapes fixed");
        return true;
      }
    }
    return false;
  }

  void settle(const Fork &fork, bool holds, const Twine &reason) {
    b.check(fork.condition, ShapeConstraint::Equal, holds,
            "in this run the If gives a rank that " + reason);
    forks.taken.emplace_back(fork, holds);
  }

  /// Builds a branch with `nodes` on both sides, if its results then agree.
  bool tryBranches(const Fork &fork, Nodes nodes, Nodes later,
                   MutableArrayRef<Side> sides) {
    SmallVector<Export> results = findExports(nodes, later, exports);
    Operation *draft = nullptr;
    bool agrees = true;
    auto branch = [&](bool holds) {
      draft = b.ops.getInsertionBlock()->getParentOp();
      std::optional<Data> data =
          importSide(fork, holds, nodes, results, later.empty(), sides[holds]);
      agrees &= data.has_value();
      // Failing any sooner would spoil the other side.
      if (!holds)
        b.require(agrees && sides[0].narrow == sides[1].narrow, "");
      return data.value_or(Data());
    };
    Data data = buildIfOfData(b, fork.condition, branch);
    if (b.takeFailure()) {
      b.discard(draft);
      return false;
    }
    for (auto [result, datum, narrow] :
         llvm::zip_equal(results, data, sides[0].narrow))
      scope.names[result.name] = {.value = datum, .narrow = narrow};
    return true;
  }

  /// The `results`, if they can leave the branch.
  std::optional<Data> importSide(const Fork &fork, bool holds, Nodes nodes,
                                 ArrayRef<Export> results, bool isLast,
                                 Side &side) {
    llvm::SaveAndRestore restore(forks.taken);
    llvm::SaveAndRestore doubled(forks.copies, forks.copies * 2);
    forks.taken.emplace_back(fork, holds);
    Scope inner{
        .parent = &scope, .caller = scope.caller, .opsets = scope.opsets};
    size_t earlier = importer.failures.size();
    bool canLeave =
        ForkingImporter(importer, inner, results, isWhole && isLast).run(nodes);
    side = {takeFailures(earlier), canLeave};
    if (!canLeave || !side.failures.empty())
      return std::nullopt;
    Data data;
    for (const auto &[name, rank] : results) {
      const Scope::Binding &binding = inner.names[name];
      canLeave &= binding.value && (isLast || !mustStayInside(binding));
      if (rank && binding.value.tensor)
        side.hasDeclaredRanks &=
            getTensorType(binding.value.tensor).getRank() == *rank;
      data.push_back(binding.value);
      side.narrow.push_back(binding.narrow);
    }
    return canLeave ? std::optional(data) : std::nullopt;
  }

  GraphImporter &importer;
  GraphBuilder &b;
  Forks &forks;
  Scope &scope;
  ArrayRef<Export> exports;
  bool isWhole;
};

void GraphImporter::importNodes(ArrayRef<const proto::NodeProto *> nodes,
                                Scope &scope, ArrayRef<Export> exports) {
  ForkingImporter(*this, scope, exports, /*isWhole=*/true).run(nodes);
}

} // namespace kiln::onnx

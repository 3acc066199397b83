// Cuts a model after one of its nodes. Making every tensor an output would stop
// all fusion, and hide any fault in it. A cut exposes only the tensors that
// cross it, so the nodes before it are optimised much as in the whole model.

#include "Probe.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Import/Onnx.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"
#include "llvm/Support/FormatVariadic.h"

namespace kiln {
namespace {
struct Candidate {
  NodeTensor names;
  Value value;
};
} // namespace

static void setResults(func::FuncOp entry, ValueRange values,
                       ArrayRef<DictionaryAttr> attributes) {
  Block &body = entry.front();
  body.getTerminator()->setOperands(values);
  entry.setType(FunctionType::get(entry.getContext(), entry.getArgumentTypes(),
                                  values.getTypes()));
  entry.setAllResultAttrs(attributes);
}

/// The tensors that the importer added as results, which are removed again.
static SmallVector<Candidate> takeImportedTensors(func::FuncOp entry) {
  SmallVector<Candidate> tensors;
  SmallVector<Value> outputs;
  SmallVector<DictionaryAttr> attributes;
  for (auto [index, value] :
       llvm::enumerate(entry.front().getTerminator()->getOperands())) {
    auto name = entry.getResultAttrOfType<StringAttr>(index, kNameAttr);
    auto node = entry.getResultAttrOfType<StringAttr>(index, kNodeAttr);
    if (node && name) {
      tensors.push_back({{node.str(), name.str()}, value});
    } else {
      outputs.push_back(value);
      attributes.push_back(entry.getResultAttrDict(index));
    }
  }
  if (!tensors.empty())
    setResults(entry, outputs, attributes);
  return tensors;
}

/// In a `.mlir` model each op is a node, called by its name or else its line.
static SmallVector<Candidate> getOpResults(func::FuncOp entry) {
  SmallVector<Candidate> tensors;
  for (Operation &op : entry.front()) {
    std::string node = llvm::join(getNodeNames(op.getLoc()), ", ");
    if (node.empty()) {
      auto place = op.getLoc()->findInstanceOf<FileLineColLoc>();
      node = llvm::formatv("{0} on line {1}", op.getName(),
                           place ? place.getLine() : 0);
    }
    for (Value result : op.getResults()) {
      if (!isa<RankedTensorType>(result.getType()) || isa<tensor::EmptyOp>(op))
        continue;
      std::string name = llvm::formatv("%{0}", tensors.size());
      tensors.push_back({{node, name}, result});
    }
  }
  return tensors;
}

/// The ops that `values` depend on, their own included.
static DenseSet<Operation *> getAncestors(SmallVector<Value> values) {
  DenseSet<Operation *> ancestors;
  while (!values.empty()) {
    Operation *op = values.pop_back_val().getDefiningOp();
    if (op && ancestors.insert(op).second)
      op->walk([&](Operation *part) {
        llvm::append_range(values, part->getOperands());
      });
  }
  return ancestors;
}

/// The last of `tensors`, and the others that the rest of the model reads.
static SmallVector<Candidate> getCrossing(ArrayRef<Candidate> tensors,
                                          Block &body) {
  DenseSet<Operation *> before = getAncestors(
      llvm::map_to_vector(tensors, std::mem_fn(&Candidate::value)));
  auto isAfter = [&](Operation *user) {
    return !isa<tensor::DimOp>(user) &&
           !before.contains(body.findAncestorOpInBlock(*user));
  };
  return llvm::filter_to_vector(tensors, [&](const Candidate &tensor) {
    return &tensor == &tensors.back() ||
           llvm::any_of(tensor.value.getUsers(), isAfter);
  });
}

static void removeDeadOps(Block &body) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(body)))
    if (isOpTriviallyDead(&op))
      op.erase();
}

static std::vector<NodeTensor> applyProbe(func::FuncOp entry,
                                          const Probe &probe) {
  Block &body = entry.front();
  SmallVector<Candidate> tensors = takeImportedTensors(entry);
  if (tensors.empty())
    tensors = getOpResults(entry);
  DenseSet<Operation *> needed =
      getAncestors({body.getTerminator()->getOperand(probe.output)});
  llvm::erase_if(tensors, [&](const Candidate &tensor) {
    Operation *op = tensor.value.getDefiningOp();
    return !needed.contains(op) || op->hasTrait<OpTrait::ConstantLike>();
  });
  removeDeadOps(body);
  auto names = llvm::map_range(tensors, std::mem_fn(&Candidate::names));
  std::vector<NodeTensor> list(names.begin(), names.end());

  if (probe.last)
    tensors = getCrossing(ArrayRef(tensors).take_front(*probe.last + 1), body);
  Builder builder(entry);
  setResults(entry,
             llvm::map_to_vector(tensors, std::mem_fn(&Candidate::value)),
             llvm::map_to_vector(tensors, [&](const Candidate &tensor) {
               return builder.getDictionaryAttr(NamedAttribute(
                   kNameAttr, builder.getStringAttr(tensor.names.tensor)));
             }));
  removeDeadOps(body);
  return list;
}

std::vector<NodeTensor> applyProbe(ModuleOp module, const Probe &probe) {
  std::vector<NodeTensor> tensors;
  for (func::FuncOp entry : getEntryPoints(module))
    if (entry.getName() == probe.entry && entry.getBody().hasOneBlock() &&
        probe.output < entry.getNumResults())
      tensors = applyProbe(entry, probe);
  return tensors;
}

} // namespace kiln

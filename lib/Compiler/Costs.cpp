// Asks the target about each kernel once it is scheduled, and reads the rest
// off the host program.

#include "kiln/Compiler/Costs.h"
#include "Calibration.h"
#include "Compilation.h"

#include "kiln/Compiler/Errors.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Dialect/Host/Ops.h"
#include "kiln/Tile/Chains.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

namespace kiln {
namespace json = llvm::json;

static int64_t countTensorBytes(Type type) {
  auto tensor = cast<ShapedType>(type);
  return tensor.getNumElements() * getByteWidth(tensor);
}

/// Why the work of `entry` is known only when it runs, or nothing.
static std::string findUnknown(host::EntryOp entry) {
  for (auto input : entry.getOps<host::InputOp>())
    if (!input.getSizes().empty())
      return "input '" + input.getTensorName().str() +
             "' has dynamic sizes; give it a shape of numbers";
  std::string reason;
  entry.walk([&](Operation *op) {
    auto state = dyn_cast<host::StateOp>(op);
    if (isa<host::LaunchOp>(op) && op->getParentOp() != entry)
      reason = "the model has a branch or a loop";
    else if (reason.empty() &&
             (isa<host::SlotOp>(op) || (state && state.getRows())))
      reason = "some of the model's sizes depend on its data";
  });
  return reason;
}

static int64_t getNumber(Value index) {
  return getConstantIntValue(index).value_or(0);
}

static json::Object describeLaunch(host::LaunchOp launch, const Costs &costs) {
  json::Object kinds;
  for (const auto &[kind, amount] : costs)
    kinds[kind] = amount;
  json::Array nodes;
  for (StringRef node : getNodeNames(launch.getLoc()))
    nodes.push_back(json::isUTF8(node) ? node.str() : json::fixUTF8(node));
  // A tile kernel that the model brought along has no counts.
  auto work = llvm::map_to_vector(launch.getWork(), getNumber);
  work.resize(5);
  return json::Object{{"kernel", launch.getKernel().str()},
                      {"nodes", std::move(nodes)},
                      {"schedule", launch.getSchedule().value_or("").str()},
                      {"tasks", getNumber(launch.getTasks())},
                      {"scratch_bytes", getNumber(launch.getScratch())},
                      {"weight_bytes", work[2]},
                      {"tensor_bytes", work[3] + work[4]},
                      {"costs", std::move(kinds)}};
}

static json::Object describeEntry(host::EntryOp entry,
                                  llvm::StringMap<Costs> &costs) {
  json::Array launches;
  int64_t weightBytes = 0, tensorBytes = 0;
  DenseSet<Attribute> weights;
  for (Operation &op : entry.getOps())
    llvm::TypeSwitch<Operation *>(&op)
        .Case([&](host::LaunchOp launch) {
          launches.push_back(describeLaunch(launch, costs[launch.getKernel()]));
        })
        .Case([&](host::WeightOp weight) {
          if (weights.insert(weight.getValue()).second)
            weightBytes += countTensorBytes(weight.getValue().getType());
        })
        .Case([&](host::ArenaOp arena) {
          tensorBytes += getNumber(arena.getBytes());
        })
        .Case<host::InputOp, host::OutputOp, host::StateOp>([&](auto tensor) {
          tensorBytes += countTensorBytes(tensor.getTensorType());
        });
  return json::Object{{"launches", std::move(launches)},
                      {"weight_bytes", weightBytes},
                      {"tensor_bytes", tensorBytes}};
}

llvm::Expected<json::Object> listCosts(const ModelSource &given,
                                       const CompileOptions &asked,
                                       StringRef entryName) {
  ModelSource source = given.withSnapshot();
  CompileOptions options;
  if (llvm::Error error = planQuantization(source, asked).moveInto(options))
    return error;
  Compilation::Owner compilation =
      Compilation::create(source, options, options.target);
  if (llvm::Error error = compilation->findKernels())
    return error;
  if (llvm::Error error = compilation->schedule())
    return error;
  const Target &target = compilation->getTarget();
  llvm::StringMap<Costs> costs;
  for (func::FuncOp kernel : getKernels(compilation->getModule())) {
    std::optional<Costs> counted = target.countCosts(kernel);
    if (!counted)
      return errorIn(source.path, "the target '" + target.info.name +
                                      "' has no model of its time");
    costs[kernel.getName()] = *counted;
  }
  if (llvm::Error error = compilation->planMemory())
    return error;
  for (func::FuncOp kernel : getKernels(compilation->getModule()))
    if (auto links = kernel->getAttrOfType<ArrayAttr>(codegen::kChainAttr))
      for (StringRef link : links.getAsValueRange<StringAttr>())
        for (const auto &[kind, amount] : Costs(costs[link]))
          costs[kernel.getName()][kind] += amount;

  auto entries =
      llvm::to_vector(compilation->getModule().getOps<host::EntryOp>());
  auto *entry = llvm::find_if(entries, [&](host::EntryOp other) {
    return other.getSymName() == (entryName.empty() ? "main" : entryName);
  });
  if (entry == entries.end() && entryName.empty())
    entry = entries.begin();
  if (entry == entries.end())
    return errorIn(source.path, "there is no entry point '" + entryName + "'");
  if (std::string reason = findUnknown(*entry); !reason.empty())
    return errorIn(source.path, "there is no estimate, as " + reason);
  json::Object all = describeEntry(*entry, costs);
  all["target"] = target.info.fingerprint;
  return all;
}

} // namespace kiln

// Matches an operator's arguments with the parameters of a user's function, and
// copies the function's ops into the graph.

#include "kiln/Composite/Calls.h"
#include "kiln/Composite/Ops.h"
#include "kiln/Dialect/EntryPoint.h"

#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/FormatVariadic.h"

namespace kiln::composite {

using llvm::createStringError;
using llvm::formatv;

/// Whether `function` means the same at any rank: it combines its parameters
/// element by element, with scalars, and fixes no size.
static bool isElementwise(func::FuncOp function) {
  auto isOpen = [](Type type) {
    auto tensor = dyn_cast<RankedTensorType>(type);
    return tensor && llvm::all_of(tensor.getShape(), ShapedType::isDynamic);
  };
  return llvm::all_of(function.getArgumentTypes(), isOpen) &&
         llvm::all_of(
             function.front().without_terminator(), [&](Operation &op) {
               return (op.hasTrait<Pointwise>() || isa<ConstantOp>(op)) &&
                      llvm::all_of(op.getResultTypes(), isOpen);
             });
}

//===----------------------------------------------------------------------===//
// Matching
//===----------------------------------------------------------------------===//

static bool fits(const Argument &argument, Type parameter, bool takesAnyRank) {
  auto type = dyn_cast<RankedTensorType>(parameter);
  if (!type)
    return false;
  Tensor value = argument.value;
  bool adapts = argument.isNumber &&
                (isa<FloatType>(type.getElementType()) || !value.isFloat());
  if (!adapts && value.getElementType() != type.getElementType())
    return false;
  return (takesAnyRank && type.getRank() > 0) ||
         succeeded(verifyCompatibleShape(getStaticShape(value.getShape()),
                                         type.getShape()));
}

static llvm::Error checkStrings(func::FuncOp function,
                                ArrayRef<Argument> arguments) {
  auto expected = function->getAttrOfType<DictionaryAttr>(kExpectsAttr);
  for (const Argument &argument : arguments) {
    if (argument.value)
      continue;
    auto text = expected ? expected.getAs<StringAttr>(argument.name) : nullptr;
    if (text && text != argument.text)
      return createStringError(formatv("expects {0} to be \"{1}\", not \"{2}\"",
                                       argument.name, text.getValue(),
                                       argument.text));
    if (!text && !argument.isDefault)
      return createStringError(
          formatv("ignores '{0}'; if it is right for this value, give it "
                  "`attributes {{{2} = {{{0} = \"{1}\"}}`",
                  argument.name, argument.text, kExpectsAttr));
  }
  return llvm::Error::success();
}

/// The argument for each parameter, or why `function` does not fit.
static llvm::Expected<SmallVector<const Argument *>>
match(func::FuncOp function, ArrayRef<Argument> arguments) {
  if (llvm::Error error = checkStrings(function, arguments))
    return error;
  SmallVector<const Argument *> taken(function.getNumArguments());
  auto findFree = [&](auto isRight) -> const Argument * {
    for (const Argument &argument : arguments)
      if (argument.value && !llvm::is_contained(taken, &argument) &&
          isRight(argument))
        return &argument;
    return nullptr;
  };
  for (size_t index : llvm::seq(taken.size()))
    if (auto name = function.getArgAttrOfType<StringAttr>(index, kNameAttr))
      taken[index] = findFree([&](auto &free) { return name == free.name; });
  for (const Argument *&argument : taken)
    if (!argument)
      argument = findFree(std::mem_fn(&Argument::isPositional));

  if (const Argument *left = findFree(std::not_fn(&Argument::isDefault)))
    return createStringError(
        formatv("has no parameter for '{0}'; add one with `{{{1} = \"{0}\"}`",
                left->name, kNameAttr));
  bool takesAnyRank = isElementwise(function);
  for (auto [index, argument, type] :
       llvm::enumerate(taken, function.getArgumentTypes())) {
    if (!argument)
      return createStringError(
          formatv("is given nothing for its parameter {0}", index + 1));
    if (!fits(*argument, type, takesAnyRank))
      return createStringError(formatv("takes {0} for '{1}', which is {2}",
                                       type, argument->name,
                                       argument->value.getValue().getType()));
  }
  return taken;
}

//===----------------------------------------------------------------------===//
// Inlining
//===----------------------------------------------------------------------===//

/// Builds each op again, for whatever shapes its operands now have.
static void copyElementwise(GraphBuilder &b, Block &body, IRMapping &values) {
  for (Operation &op : body.without_terminator()) {
    SmallVector<Tensor> operands;
    for (Value operand : op.getOperands())
      operands.emplace_back(b, values.lookup(operand));
    b.prepareBroadcast(operands);
    if (b.failed())
      return;
    Operation *copy = op.clone();
    copy->setLoc(b.loc);
    copy->setOperands(
        llvm::map_to_vector(operands, std::mem_fn(&Tensor::getValue)));
    Value result =
        isa<ConstantOp>(op)
            ? b.ops.insert(copy)->getResult(0)
            : kiln::detail::inferOrErase(b.ops, copy).value_or(Value());
    values.map(op.getResult(0), result);
  }
}

/// `value` in exactly the type of `parameter`, with the sizes that this states
/// checked. `named` holds the size of each `kiln.dims` name so far.
static Value pass(Tensor value, BlockArgument parameter,
                  llvm::StringMap<Dim> &named) {
  GraphBuilder &b = value.getBuilder();
  RankedTensorType type = getTensorType(parameter);
  SmallVector<Value> sizes;
  for (auto [axis, size, stated] :
       llvm::enumerate(value.getShape(), type.getShape())) {
    StringRef name = getDimName(parameter, static_cast<int64_t>(axis));
    Dim needed = ShapedType::isStatic(stated) ? stated
                 : name.empty() ? size
                                : named.try_emplace(name, size).first->second;
    b.check(size, ShapeConstraint::Equal, needed,
            "an argument has size {0} where its function takes {1}");
    if (ShapedType::isDynamic(stated))
      sizes.push_back(needed.materializeValue(b.ops, b.loc));
  }
  if (b.failed())
    return {};
  return ReshapeOp::create(b.ops, b.loc, value.getValue(), sizes,
                           type.getShape());
}

static SmallVector<Tensor> inlineBody(GraphBuilder &b, func::FuncOp function,
                                      ArrayRef<const Argument *> arguments) {
  Block &body = function.front();
  bool takesAnyRank = isElementwise(function);
  IRMapping values;
  llvm::StringMap<Dim> named;
  for (auto [parameter, argument] :
       llvm::zip_equal(body.getArguments(), arguments)) {
    Tensor value =
        argument->value.cast(getTensorType(parameter).getElementType());
    values.map(Value(parameter),
               takesAnyRank ? value.getValue() : pass(value, parameter, named));
  }
  if (b.failed())
    return {};
  if (takesAnyRank)
    copyElementwise(b, body, values);
  else
    for (Operation &op : body.without_terminator())
      b.ops.clone(op, values)->walk([&](Operation *part) {
        part->setLoc(b.loc);
      });

  SmallVector<Tensor> results;
  for (Value returned : body.getTerminator()->getOperands()) {
    if (!b.require(isa<RankedTensorType>(returned.getType()),
                   "@" + function.getName() + " must return tensors"))
      return {};
    // The type may say `?` for a size that is known at this call.
    Value result = values.lookup(returned);
    Shape shape = b.getShape(result);
    if (!llvm::equal(getStaticShape(shape), getTensorType(result).getShape())) {
      SizeList sizes = b.split(shape);
      result =
          b.create<ReshapeOp>(result, sizes.values, sizes.constants).getValue();
    }
    results.emplace_back(b, result);
  }
  return results;
}

SmallVector<Tensor> inlineCall(GraphBuilder &b,
                               ArrayRef<func::FuncOp> functions,
                               ArrayRef<Argument> arguments) {
  if (b.failed())
    return {};
  SmallVector<std::string> reasons;
  for (func::FuncOp function : functions) {
    auto taken = match(function, arguments);
    if (taken)
      return inlineBody(b, function, *taken);
    // Linking may have renamed the function.
    auto origin = dyn_cast<NameLoc>(function.getLoc());
    reasons.push_back(
        (origin ? origin.getName().str() : "@" + function.getName().str()) +
        " " + llvm::toString(taken.takeError()));
  }
  b.fail(llvm::join(reasons, "; "));
  return {};
}

//===----------------------------------------------------------------------===//
// composite.call
//===----------------------------------------------------------------------===//

static SmallVector<Argument, 0> getArguments(GraphBuilder &b, CallOp call) {
  auto isIn = [](ArrayAttr list, StringRef name) {
    return list && llvm::is_contained(list.getAsValueRange<StringAttr>(), name);
  };
  ArrayAttr names = call.getNamesAttr();
  size_t count = call.getInputs().size();
  if (!b.require(call.getKeywords() <= count &&
                     (!names || names.size() == count),
                 "names and keywords must suit the number of inputs"))
    return {};
  SmallVector<Argument, 0> arguments;
  for (auto [index, input] : llvm::enumerate(call.getInputs())) {
    std::string name = names ? cast<StringAttr>(names[index]).str()
                             : "input" + std::to_string(index);
    arguments.push_back({.name = name,
                         .value = Tensor(b, input),
                         .isPositional = index < count - call.getKeywords(),
                         .isNumber = isIn(call.getNumbersAttr(), name)});
  }
  for (NamedAttribute entry :
       call.getStrings().value_or(b.ops.getDictionaryAttr({})))
    if (auto text = dyn_cast<StringAttr>(entry.getValue());
        b.require(static_cast<bool>(text), "strings may hold only strings"))
      arguments.push_back({entry.getName().str(), b, text.getValue()});
  for (Argument &argument : arguments)
    argument.isDefault = isIn(call.getDefaultsAttr(), argument.name);
  return arguments;
}

SmallVector<Tensor> inlineCall(GraphBuilder &b, CallOp call) {
  SmallVector<func::FuncOp> functions;
  for (auto function : call->getParentOfType<ModuleOp>().getOps<func::FuncOp>())
    if (function->getAttr(kDefinesAttr) == call.getCalleeAttr() &&
        function.getBody().hasOneBlock() && !function->isAncestor(call))
      functions.push_back(function);
  if (!b.require(!functions.empty(), "nothing defines '" + call.getCallee() +
                                         "'; give it with --operator"))
    return {};
  SmallVector<Tensor> results = inlineCall(b, functions, getArguments(b, call));
  b.require(results.size() == call.getNumResults(),
            formatv("the function gives {0} results, not {1}", results.size(),
                    call.getNumResults()));
  if (std::optional<std::string> reason = b.takeFailure())
    b.fail(call.getCallee() + ": " + *reason);
  return results;
}

} // namespace kiln::composite

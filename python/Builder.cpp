// Binds a builder of one function, `main`. It knows no op in particular: what
// an op takes, and whether it is valid, is for the op's own definition to say.

#include "Builder.h"

#include "kiln/Compiler/Pipelines.h"
#include "kiln/Dialect/Ops.h"
#include "kiln/Dialect/Program.h"

#include "mlir/AsmParser/AsmParser.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinDialect.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "mlir/Parser/Parser.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <vector>

namespace nb = nanobind;

namespace kiln::python {
namespace {

/// A block, which its builder owns.
struct BlockRef {
  Block *block;
};

/// The attributes that a Python value may stand for, the plainest first. A null
/// one means to leave the attribute out.
using Forms = SmallVector<Attribute, 4>;

template <typename... Enums>
void addEnumCases(Forms &forms, StringAttr name) {
  auto add = [&](auto found) {
    if (found)
      forms.push_back(mlir::Builder(name.getContext())
                          .getI32IntegerAttr(static_cast<int32_t>(*found)));
  };
  (add(symbolizeEnum<Enums>(name.getValue())), ...);
}

class FunctionBuilder {
public:
  FunctionBuilder() {
    DialectRegistry registry;
    registerDialects(registry);
    context.appendDialectRegistry(registry);
    context.loadDialect<KilnDialect, func::FuncDialect>();
    context.getDiagEngine().registerHandler(
        [this](Diagnostic &diagnostic) { complaint = diagnostic.str(); });
    module = ModuleOp::create(ops.getUnknownLoc());
    ops.setInsertionPointToEnd(module->getBody());
    main = func::FuncOp::create(ops, ops.getUnknownLoc(), "main",
                                ops.getFunctionType({}, {}));
    ops.setInsertionPointToEnd(main.addEntryBlock());
  }

  Type getScalarType(const std::string &name) {
    if (Type type = parseType(name, &context))
      return type;
    throw nb::type_error(complaint.c_str());
  }

  Attribute getNumber(Type type, nb::handle value) {
    Type element = getElementTypeOrSelf(type);
    Attribute number;
    if (isa<FloatType>(element)) {
      number = ops.getFloatAttr(element, nb::cast<double>(value));
    } else {
      unsigned width = element.isIndex() ? 64 : element.getIntOrFloatBitWidth();
      APInt bits(64, PyLong_AsUnsignedLongLongMask(nb::int_(value).ptr()));
      number = ops.getIntegerAttr(element, bits.trunc(width));
    }
    auto tensor = dyn_cast<ShapedType>(type);
    return tensor ? DenseElementsAttr::get(tensor, number) : number;
  }

  /// Gives each value the first of its forms that the op `name` accepts.
  Attribute getAttributes(std::string_view name, const nb::dict &values) {
    RegisteredOperationName op = lookUp(name);
    NamedAttrList attributes;
    for (auto [given, value] : values) {
      StringAttr key = ops.getStringAttr(nb::cast<std::string_view>(given));
      // A name with a dialect's prefix may go on any op.
      if (!key.getValue().contains('.') &&
          !llvm::is_contained(op.getAttributeNames(), key))
        throw nb::type_error(
            (op.getStringRef() + " has no attribute " + key.getValue())
                .str()
                .c_str());
      Forms forms = getForms(value);
      const Attribute *chosen = llvm::find_if(
          forms, [&](Attribute form) { return accepts(op, key, form); });
      if (chosen == forms.end())
        throw nb::value_error(complaint.c_str());
      if (*chosen)
        attributes.append(key, *chosen);
    }
    return attributes.getDictionary(&context);
  }

  /// `operands` has a group of values for each operand in the op's definition.
  std::vector<Value>
  create(std::string_view name, const std::vector<std::vector<Value>> &operands,
         const std::vector<Type> &types, Attribute attributes,
         const std::vector<BlockRef> &regions, std::string_view place) {
    OperationState state(locate(place), lookUp(name));
    state.addTypes(types);
    state.addAttributes(cast<DictionaryAttr>(attributes).getValue());
    SmallVector<int32_t> segments;
    for (const std::vector<Value> &group : operands) {
      state.addOperands(group);
      segments.push_back(static_cast<int32_t>(group.size()));
    }
    if (state.name.hasTrait<OpTrait::AttrSizedOperandSegments>())
      state.addAttribute("operandSegmentSizes",
                         ops.getDenseI32ArrayAttr(segments));
    for (auto [block] : regions) {
      Region *region = state.addRegion();
      block->moveBefore(region, region->end());
    }
    Operation *op = ops.create(state);
    // A terminator has no parent yet, and is verified with it.
    if (!op->hasTrait<OpTrait::IsTerminator>() &&
        (failed(state.name.verifyInvariants(op)) ||
         failed(state.name.verifyRegionInvariants(op)))) {
      op->erase();
      throw nb::value_error(complaint.c_str());
    }
    return {op->result_begin(), op->result_end()};
  }

  /// Elements that the compiler is given under `key`.
  Attribute getResource(std::string_view key, Type type) {
    auto &resources =
        DenseResourceElementsHandle::getManagerInterface(&context);
    return DenseResourceElementsAttr::get(cast<ShapedType>(type),
                                          resources.insert(key));
  }

  /// A constant of a resource, which `create` would find empty and refuse.
  Value createWeight(Attribute resource, std::string_view place) {
    return ConstantOp::create(ops, locate(place), cast<ElementsAttr>(resource));
  }

  /// Adds the one function of `text` to the kernels, and returns its symbol.
  Attribute addKernel(std::string_view text) {
    auto parsed = parseSourceString(text, &context);
    if (!parsed)
      throw nb::value_error(complaint.c_str());
    if (!kernels) {
      auto builder = OpBuilder::atBlockEnd(module->getBody());
      kernels.emplace(
          ModuleOp::create(builder, ops.getUnknownLoc(), kKernelsModule));
    }
    auto kernel = cast<func::FuncOp>(parsed.release());
    kernels->insert(kernel);
    return getKernelSymbol(kernel);
  }

  /// A block that is in no op until `create` is given it.
  BlockRef addBlock() { return {&drafts.emplaceBlock()}; }

  BlockRef getBlock() { return {ops.getInsertionBlock()}; }
  void setBlock(BlockRef to) { ops.setInsertionPointToEnd(to.block); }

  Value addArgument(Type type, const nb::dict &attributes) {
    argumentAttributes.push_back(getDictionary(attributes));
    return main.front().addArgument(type, ops.getUnknownLoc());
  }

  /// Ends the function, and prints the module that holds it.
  std::string finish(const std::vector<Value> &results,
                     const std::vector<nb::dict> &resultAttributes,
                     const nb::dict &moduleAttributes) {
    func::ReturnOp::create(ops, ops.getUnknownLoc(), results);
    main.setType(ops.getFunctionType(main.front().getArgumentTypes(),
                                     TypeRange(ValueRange(results))));
    main.setAllArgAttrs(argumentAttributes);
    main.setAllResultAttrs(
        llvm::map_to_vector(resultAttributes, [&](const auto &each) {
          return getDictionary(each);
        }));
    (*module)->setAttrs(getDictionary(moduleAttributes));
    std::string text;
    llvm::raw_string_ostream os(text);
    // The verifier would miss the elements of the weights.
    module->print(
        os,
        OpPrintingFlags().enableDebugInfo().useLocalScope().assumeVerified());
    return text;
  }

private:
  RegisteredOperationName lookUp(StringRef name) {
    context.getOrLoadDialect(name.split('.').first);
    if (auto op = RegisteredOperationName::lookup(name, &context))
      return *op;
    throw nb::type_error(("there is no op " + name).str().c_str());
  }

  Location locate(StringRef place) {
    return place.empty() ? ops.getUnknownLoc()
                         : NameLoc::get(ops.getStringAttr(place));
  }

  bool accepts(OperationName op, StringAttr key, Attribute form) {
    NamedAttrList trial;
    if (form)
      trial.append(key, form);
    return succeeded(op.verifyInherentAttrs(
        trial, [&] { return emitError(ops.getUnknownLoc()); }));
  }

  DictionaryAttr getDictionary(const nb::dict &values) {
    NamedAttrList entries;
    for (auto [key, value] : values)
      entries.append(nb::cast<std::string_view>(key), getForms(value).front());
    return entries.getDictionary(&context);
  }

  Forms getForms(nb::handle value) {
    if (value.is(Py_True))
      return {ops.getUnitAttr(), ops.getBoolAttr(true)};
    if (value.is(Py_False))
      return {ops.getBoolAttr(false), nullptr};
    if (nb::isinstance<nb::int_>(value))
      return {getNumber(ops.getI64Type(), value),
              getNumber(ops.getF64Type(), value)};
    if (nb::isinstance<nb::float_>(value))
      return {getNumber(ops.getF64Type(), value),
              getNumber(ops.getF32Type(), value)};
    if (nb::isinstance<nb::str>(value))
      return getFormsOfName(
          ops.getStringAttr(nb::cast<std::string_view>(value)));
    if (nb::isinstance<nb::list>(value))
      return getFormsOfList(value);
    if (nb::isinstance<nb::dict>(value))
      return {getDictionary(nb::borrow<nb::dict>(value))};
    if (nb::isinstance<Type>(value))
      return {TypeAttr::get(nb::cast<Type>(value))};
    if (nb::isinstance<Attribute>(value))
      return {nb::cast<Attribute>(value)};
    nb::raise_type_error("%s is not an attribute", nb::repr(value).c_str());
  }

  Forms getFormsOfName(StringAttr name) {
    Forms forms{name};
    addEnumCases<MathKind, BitwiseKind, CompareKind, ReduceKind, ZeroRows>(
        forms, name);
    if (auto predicate = arith::symbolizeCmpIPredicate(name))
      forms.push_back(arith::CmpIPredicateAttr::get(&context, *predicate));
    return forms;
  }

  Forms getFormsOfList(nb::handle list) {
    SmallVector<Attribute> items;
    for (nb::handle item : list)
      items.push_back(getForms(item).front());
    Forms forms{ops.getArrayAttr(items)};
    if (std::vector<int64_t> integers; nb::try_cast(list, integers, false))
      forms.push_back(ops.getDenseI64ArrayAttr(integers));
    if (std::vector<double> floats; nb::try_cast(list, floats))
      forms.push_back(ops.getDenseF64ArrayAttr(floats));
    return forms;
  }

  MLIRContext context{MLIRContext::Threading::DISABLED};
  OpBuilder ops{&context};
  OwningOpRef<ModuleOp> module;
  func::FuncOp main;
  std::optional<SymbolTable> kernels;
  SmallVector<DictionaryAttr> argumentAttributes;
  /// The blocks of no op. They may use the module's values, so they go first.
  Region drafts;
  /// The latest diagnostic.
  std::string complaint;
};

/// Binds one of MLIR's handles, which is valid as long as its builder is.
template <typename Handle>
void defineHandle(nb::module_ &module, const char *name) {
  nb::class_<Handle>(module, name)
      .def(
          "__eq__", [](Handle a, Handle b) { return a == b; },
          nb::is_operator())
      .def("__hash__", [](Handle self) { return size_t(hash_value(self)); });
}

} // namespace

void defineBuilder(nb::module_ &module) {
  module.attr("DYNAMIC") = ShapedType::kDynamic;
  defineHandle<Type>(module, "Type");
  defineHandle<Attribute>(module, "Attribute");
  defineHandle<Value>(module, "Value");
  nb::class_<BlockRef>(module, "Block")
      .def("add_argument", [](BlockRef self, Type type) -> Value {
        return self.block->addArgument(type,
                                       UnknownLoc::get(type.getContext()));
      });
  nb::class_<FunctionBuilder>(module, "Builder")
      .def(nb::init<>())
      .def("scalar_type", &FunctionBuilder::getScalarType)
      .def_static("tensor_type",
                  [](const std::vector<int64_t> &shape, Type element) -> Type {
                    return RankedTensorType::get(shape, element);
                  })
      .def("number", &FunctionBuilder::getNumber)
      .def("attributes", &FunctionBuilder::getAttributes)
      .def("create", &FunctionBuilder::create)
      .def("resource", &FunctionBuilder::getResource)
      .def("weight", &FunctionBuilder::createWeight)
      .def("add_kernel", &FunctionBuilder::addKernel)
      .def("add_block", &FunctionBuilder::addBlock)
      .def_prop_rw("block", &FunctionBuilder::getBlock,
                   &FunctionBuilder::setBlock)
      .def("add_argument", &FunctionBuilder::addArgument)
      .def("finish", &FunctionBuilder::finish);
}

} // namespace kiln::python

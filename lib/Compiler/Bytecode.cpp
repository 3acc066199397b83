// Translates a `host.entry` into bytecode, with a register for each value.
//
// A register holds a boolean as 0 or 1, and any other integer extended to 64
// bits: with zeros if its type is unsigned, and otherwise with its sign.

#include "Bytecode.h"
#include "kiln/Compiler/Dtypes.h"
#include "kiln/Composite/Random.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/EntryPoint.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/MathExtras.h"
#include "llvm/Support/SaveAndRestore.h"

#include <map>
#include <utility>

namespace kiln::host {

using runtime::Opcode;
using runtime::Register;

static unsigned getBits(Type type) {
  return type.isIndex() ? 64 : type.getIntOrFloatBitWidth();
}

/// "node: ", for the first of the model's nodes that `op` comes from.
static std::string getBlame(Operation *op) {
  SmallVector<StringRef> nodes = getNodeNames(op->getLoc());
  return nodes.empty() ? "" : (nodes.front() + ": ").str();
}

/// The instruction that computes `op` from its two operands, taken as signed.
static std::optional<Opcode> getBinaryOpcode(Operation *op) {
  return llvm::TypeSwitch<Operation *, std::optional<Opcode>>(op)
      .Case([](arith::AddIOp) { return Opcode::Add; })
      .Case([](arith::SubIOp) { return Opcode::Sub; })
      .Case([](arith::MulIOp) { return Opcode::Mul; })
      .Case([](arith::DivSIOp) { return Opcode::Div; })
      .Case([](arith::FloorDivSIOp) { return Opcode::FloorDiv; })
      .Case([](arith::CeilDivSIOp) { return Opcode::CeilDiv; })
      .Case([](arith::RemSIOp) { return Opcode::Rem; })
      .Case([](arith::MinSIOp) { return Opcode::Min; })
      .Case([](arith::MaxSIOp) { return Opcode::Max; })
      .Case([](arith::AndIOp) { return Opcode::And; })
      .Case([](arith::OrIOp) { return Opcode::Or; })
      .Case([](arith::XOrIOp) { return Opcode::Xor; })
      .Default(std::nullopt);
}

namespace {

class Translator {
public:
  explicit Translator(const Linkage &linkage) : linkage(linkage) {}

  llvm::Expected<runtime::Entry> run(EntryOp op);

private:
  LogicalResult translate(Operation *op);
  LogicalResult translate(Block &block);
  LogicalResult translate(scf::IfOp op);
  LogicalResult translate(scf::WhileOp op);
  LogicalResult translateArithmetic(Operation *op);
  LogicalResult translate(InputOp op);
  template <typename Op>
  LogicalResult addOutput(Op op, Register address);
  void translate(StateOp op);
  void translate(WeightOp op);
  void translate(BytesOp op);
  void translate(ArenaOp op);
  void translate(ViewOp op);
  void translate(SlotOp op);
  void translate(AssertOp op);
  void translate(LoadOp op);
  void translate(CopyOp op);
  void translate(LaunchOp op);
  Register compare(arith::CmpIOp op);

  Register addRegister(int64_t initialValue = 0) {
    entry.registers.push_back(initialValue);
    return entry.registers.size() - 1;
  }
  Register getConstant(int64_t value) {
    auto [found, isNew] = constants.try_emplace(value);
    if (isNew)
      found->second = addRegister(value);
    return found->second;
  }
  /// Appends an instruction, and returns the new register that it writes.
  Register emit(Opcode opcode, uint32_t b, uint32_t c = 0, uint32_t d = 0) {
    section->push_back({opcode, addRegister(), b, c, d});
    return section->back().a;
  }

  /// Appends a jump, for `land` to aim at the instruction that comes next then.
  size_t jump(Opcode opcode, Register condition = 0) {
    section->push_back({opcode, 0, condition});
    return section->size() - 1;
  }
  void land(size_t jump) { (*section)[jump].a = section->size(); }
  void assign(ValueRange targets, ValueRange sources);

  void define(Value value, Register reg) { registers[value] = reg; }
  Register defineNew(Value value) { return registers[value] = addRegister(); }
  Register get(Value value) const { return registers.at(value); }
  std::vector<Register> get(ValueRange values) const {
    auto mapped = llvm::map_range(values, [&](Value v) { return get(v); });
    return {mapped.begin(), mapped.end()};
  }
  Register getSigned(Value value);
  Register getUnsigned(Value value);
  Register wrap(Register reg, Type type);
  FailureOr<runtime::Tensor> describe(StringRef name, RankedTensorType type,
                                      ValueRange sizes, Register address);

  const Linkage &linkage;
  runtime::Entry entry;
  std::vector<runtime::Instruction> *section = &entry.prepare;
  DenseMap<Value, Register> registers;
  std::map<int64_t, Register> constants;
  /// The address of each offset into a buffer that has been asked for.
  DenseMap<std::pair<Register, Register>, Register> views;
  DenseMap<Value, StringRef> dimNames;
  /// The innermost op that could not be translated.
  Operation *refused = nullptr;
};

} // namespace

Register Translator::getSigned(Value value) {
  return getBits(value.getType()) == 1 ? emit(Opcode::Narrow, get(value), 1)
                                       : get(value);
}

Register Translator::getUnsigned(Value value) {
  unsigned bits = getBits(value.getType());
  if (bits == 1 || bits == 64)
    return get(value);
  return emit(Opcode::And, get(value), getConstant(llvm::maxUIntN(bits)));
}

/// Cuts a 64-bit result down to `type`.
Register Translator::wrap(Register reg, Type type) {
  unsigned bits = getBits(type);
  if (bits == 1)
    return emit(Opcode::And, reg, getConstant(1));
  return bits == 64 ? reg : emit(Opcode::Narrow, reg, bits);
}

Register Translator::compare(arith::CmpIOp op) {
  using enum arith::CmpIPredicate;
  auto isOneOf = [&](std::initializer_list<arith::CmpIPredicate> predicates) {
    return llvm::is_contained(predicates, op.getPredicate());
  };
  // Sign extension keeps the unsigned order too.
  Register lhs = getSigned(op.getLhs()), rhs = getSigned(op.getRhs());
  if (isOneOf({sgt, sle, ugt, ule}))
    std::swap(lhs, rhs);
  Opcode less =
      isOneOf({slt, sle, sgt, sge}) ? Opcode::Less : Opcode::LessUnsigned;
  Register result = emit(isOneOf({eq, ne}) ? Opcode::Equal : less, lhs, rhs);
  return isOneOf({ne, sle, sge, ule, uge})
             ? emit(Opcode::Xor, result, getConstant(1))
             : result;
}

LogicalResult Translator::translateArithmetic(Operation *op) {
  if (op->getNumResults() != 1)
    return failure();
  Value result = op->getResult(0);
  Type type = result.getType();
  if (!type.isIntOrIndex() || getBits(type) > 64)
    return failure();

  if (auto constant = dyn_cast<arith::ConstantOp>(op)) {
    APInt value = cast<IntegerAttr>(constant.getValue()).getValue();
    define(result, getConstant(getBits(type) == 1 ? value.getBoolValue()
                                                  : value.getSExtValue()));
  } else if (std::optional<Opcode> opcode = getBinaryOpcode(op)) {
    Register lhs = getSigned(op->getOperand(0));
    Register rhs = getSigned(op->getOperand(1));
    define(result, wrap(emit(*opcode, lhs, rhs), type));
  } else if (auto comparison = dyn_cast<arith::CmpIOp>(op)) {
    define(result, compare(comparison));
  } else if (isa<arith::SelectOp>(op)) {
    std::vector<Register> operands = get(op->getOperands());
    define(result, emit(Opcode::Select, operands[0], operands[1], operands[2]));
  } else if (isa<arith::IndexCastOp, arith::ExtSIOp, arith::TruncIOp>(op)) {
    define(result, wrap(getSigned(op->getOperand(0)), type));
  } else if (isa<arith::IndexCastUIOp, arith::ExtUIOp>(op)) {
    define(result, wrap(getUnsigned(op->getOperand(0)), type));
  } else {
    return failure();
  }
  return success();
}

FailureOr<runtime::Tensor> Translator::describe(StringRef name,
                                                RankedTensorType type,
                                                ValueRange sizes,
                                                Register address) {
  std::optional<kiln_dtype> dtype = getDtype(type.getElementType());
  if (!dtype)
    return failure();
  runtime::Tensor tensor{
      name.str(), static_cast<uint32_t>(*dtype), {}, address};
  auto next = sizes.begin();
  for (int64_t size : type.getShape()) {
    if (ShapedType::isStatic(size))
      tensor.dims.push_back({size, "", getConstant(size)});
    else if (Value value = *next++)
      tensor.dims.push_back(
          {KILN_DYNAMIC, dimNames.lookup(value).str(), get(value)});
  }
  return tensor;
}

LogicalResult Translator::translate(InputOp op) {
  auto size = op.getSizes().begin();
  for (auto [axis, name] :
       llvm::enumerate(op.getDimNames().getAsValueRange<StringAttr>())) {
    if (!op.getTensorType().isDynamicDim(axis))
      continue;
    dimNames[*size] = name;
    defineNew(*size++);
  }
  FailureOr<runtime::Tensor> input =
      describe(op.getTensorName(), op.getTensorType(), op.getSizes(),
               defineNew(op.getBuffer()));
  if (failed(input))
    return failure();
  entry.inputs.push_back(std::move(*input));
  return success();
}

template <typename Op>
LogicalResult Translator::addOutput(Op op, Register address) {
  FailureOr<runtime::Tensor> output =
      describe(op.getTensorName(), op.getTensorType(), op.getSizes(), address);
  if (failed(output))
    return failure();
  output->dataDependent = std::is_same_v<Op, PublishOp>;
  if (op.getPosition() >= entry.outputs.size())
    entry.outputs.resize(op.getPosition() + 1);
  entry.outputs[op.getPosition()] = std::move(*output);
  return success();
}

static std::string getBytes(ElementsAttr value) {
  ConstantData data = getConstantData(value);
  if (llvm::all_of(data.bytes, [](char byte) { return byte == 0; }))
    return "";
  std::string bytes;
  for (int64_t i = 0; i < (data.isSplat ? value.getNumElements() : 1); ++i)
    bytes.append(data.bytes.begin(), data.bytes.end());
  return bytes;
}

void Translator::translate(StateOp op) {
  runtime::State state{op.getTensorName().str(),
                       static_cast<uint64_t>(getByteWidth(op.getTensorType())),
                       /*hasRows=*/op.getRows() != nullptr};
  for (int64_t size : op.getTensorType().getShape())
    state.bytes *= ShapedType::isStatic(size) ? size : 1;
  if (state.name == composite::kRandomState && !state.hasRows &&
      state.bytes == sizeof(runtime::Draw)) {
    entry.isRandom = true;
    entry.drawAddress = defineNew(op.getBuffer());
    return;
  }
  if (ElementsAttr initial = op.getInitialAttr())
    state.initial = getBytes(initial);
  entry.states.push_back({linkage.getState(state), defineNew(op.getBuffer()),
                          state.hasRows ? defineNew(op.getRows()) : 0});
}

void Translator::translate(WeightOp op) {
  entry.weights.push_back(linkage.getWeight(op.getValue()));
  entry.weights.back().address = defineNew(op);
}

void Translator::translate(BytesOp op) {
  Register product = get(op.getFirst());
  for (Value size : op.getRest())
    product = emit(Opcode::MulSizes, product, get(size));
  define(op, product);
}

void Translator::translate(ArenaOp op) {
  entry.arenaBytes = get(op.getBytes());
  entry.arenaAddress = defineNew(op);
  section = &entry.run;
}

void Translator::translate(ViewOp op) {
  Register base = get(op.getBase()), offset = get(op.getOffset());
  auto [view, isNew] = views.try_emplace({base, offset});
  if (isNew)
    view->second = emit(Opcode::Add, base, offset);
  define(op, view->second);
}

void Translator::translate(SlotOp op) {
  entry.slotCount = std::max<uint64_t>(entry.slotCount, op.getNumber() + 1);
  define(op, emit(op.getKeep() ? Opcode::Extend : Opcode::Reserve,
                  op.getNumber(), get(op.getBytes())));
}

void Translator::translate(AssertOp op) {
  runtime::Check check{{getBlame(op)}, {}};
  for (StringRef rest = op.getMessage(); !rest.empty();) {
    StringRef after = rest;
    size_t index = 0;
    if (after.consume_front("{") && !after.consumeInteger(10, index) &&
        after.consume_front("}") && index < op.getValues().size()) {
      check.values.push_back(get(op.getValues()[index]));
      check.text.emplace_back();
      rest = after;
    } else {
      check.text.back() += rest.front();
      rest = rest.drop_front();
    }
  }
  section->push_back({Opcode::Assert, get(op.getCondition()),
                      static_cast<uint32_t>(entry.checks.size())});
  entry.checks.push_back(std::move(check));
}

void Translator::translate(LoadOp op) {
  define(op, emit(Opcode::Load, get(op.getBuffer()), get(op.getElement()),
                  *getDtype(op.getType())));
}

void Translator::translate(CopyOp op) {
  section->push_back({Opcode::Copy, get(op.getTarget()), get(op.getSource()),
                      get(op.getBytes())});
}

void Translator::translate(LaunchOp op) {
  SmallVector<StringRef> nodes = getNodeNames(op.getLoc());
  section->push_back(
      {Opcode::Launch, static_cast<uint32_t>(entry.launches.size())});
  entry.launches.push_back({.kernel = linkage.getKernel(op.getKernelAttr()),
                            .tasks = get(op.getTasks()),
                            .scratchBytes = get(op.getScratch()),
                            .buffers = get(op.getBuffers()),
                            .sizes = get(op.getSizes()),
                            .work = get(op.getWork()),
                            .nodes = {nodes.begin(), nodes.end()},
                            .schedule = op.getSchedule().value_or("").str()});
}

/// The order is free, since no block hands on the registers that it writes.
void Translator::assign(ValueRange targets, ValueRange sources) {
  for (auto [target, source] : llvm::zip_equal(targets, sources)) {
    Register to = registers.contains(target) ? get(target) : defineNew(target);
    section->push_back({Opcode::Move, to, get(source)});
  }
}

LogicalResult Translator::translate(Block &block) {
  // The addresses that a block computes do not exist where it has not run.
  llvm::SaveAndRestore outerViews(views);
  for (Operation &op : block)
    if (!op.hasTrait<OpTrait::IsTerminator>() && failed(translate(&op))) {
      refused = refused ? refused : &op;
      return failure();
    }
  return success();
}

LogicalResult Translator::translate(scf::IfOp op) {
  size_t pending = jump(Opcode::JumpIfZero, get(op.getCondition()));
  if (failed(translate(*op.thenBlock())))
    return failure();
  assign(op.getResults(), op.thenYield().getOperands());
  if (Block *otherwise = op.elseBlock()) {
    land(std::exchange(pending, jump(Opcode::Jump)));
    if (failed(translate(*otherwise)))
      return failure();
    assign(op.getResults(), op.elseYield().getOperands());
  }
  land(pending);
  return success();
}

LogicalResult Translator::translate(scf::WhileOp op) {
  assign(op.getBeforeArguments(), op.getInits());
  auto start = static_cast<uint32_t>(section->size());
  if (failed(translate(*op.getBeforeBody())))
    return failure();
  assign(op.getResults(), op.getConditionOp().getArgs());
  size_t exit =
      jump(Opcode::JumpIfZero, get(op.getConditionOp().getCondition()));
  for (auto [argument, result] :
       llvm::zip_equal(op.getAfterArguments(), op.getResults()))
    define(argument, get(result));
  if (failed(translate(*op.getAfterBody())))
    return failure();
  assign(op.getBeforeArguments(), op.getYieldOp().getOperands());
  section->push_back({Opcode::Jump, start});
  land(exit);
  return success();
}

LogicalResult Translator::translate(Operation *op) {
  return llvm::TypeSwitch<Operation *, LogicalResult>(op)
      .Case<InputOp, scf::IfOp, scf::WhileOp>(
          [&](auto known) { return translate(known); })
      .Case(
          [&](OutputOp output) { return addOutput(output, defineNew(output)); })
      .Case([&](PublishOp output) {
        return addOutput(output, get(output.getBuffer()));
      })
      .Case<StateOp, WeightOp, BytesOp, ArenaOp, ViewOp, SlotOp, AssertOp,
            LoadOp, CopyOp, LaunchOp>([&](auto known) {
        translate(known);
        return success();
      })
      .Default([&](Operation *) { return translateArithmetic(op); });
}

static llvm::Error explainRefusal(Operation *op) {
  std::string message;
  llvm::raw_string_ostream os(message);
  llvm::TypeSwitch<Operation *>(op)
      .Case<InputOp, OutputOp, PublishOp>([&](auto tensor) {
        os << "'" << tensor.getTensorName() << "' has elements of type "
           << tensor.getTensorType().getElementType()
           << ", which a model cannot take or return";
      })
      .Default([&](Operation *) {
        os << getBlame(op) << "'" << op->getName()
           << "' cannot run between kernels";
      });
  return llvm::createStringError(message);
}

llvm::Expected<runtime::Entry> Translator::run(EntryOp op) {
  entry.name = op.getSymName();
  if (failed(translate(*op.getBody())))
    return explainRefusal(refused);
  return std::move(entry);
}

llvm::Expected<runtime::Entry> translateToBytecode(EntryOp entry,
                                                   const Linkage &linkage) {
  return Translator(linkage).run(entry);
}

} // namespace kiln::host

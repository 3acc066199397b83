// Executes host programs. The loader has checked every index in them.

#include "Interpreter.h"

#include <algorithm>
#include <string>
#include <utility>

using namespace kiln::runtime;

Interpreter::Interpreter(const Model &model, std::unique_ptr<Queue> queue)
    : model(model), device(model.getDevice()), queue(std::move(queue)) {
  for (const Entry &entry : model.getEntries()) {
    for (const Launch &launch : entry.launches) {
      buffers.resize(std::max(buffers.size(), launch.buffers.size()));
      sizes.resize(std::max(sizes.size(), launch.sizes.size()));
    }
  }
}

static kiln_status checkOverflow(bool overflowed) {
  return overflowed ? fail(KILN_INVALID_ARGUMENT, "a size overflows 64 bits")
                    : KILN_OK;
}

static kiln_status failNegative(int64_t size) {
  return fail(KILN_INVALID_ARGUMENT, "a size would be negative (", size, ")");
}

static kiln_status divide(Opcode opcode, int64_t x, int64_t y,
                          int64_t &result) {
  if (y == 0)
    return fail(KILN_INVALID_ARGUMENT, "a size is divided by zero");
  if (kiln_status status = checkOverflow(x == INT64_MIN && y == -1))
    return status;
  int64_t remainder = x % y;
  result = opcode == Opcode::Rem ? remainder : x / y;
  bool isNegative = (x < 0) != (y < 0);
  if (remainder != 0 && opcode == Opcode::FloorDiv && isNegative)
    --result;
  if (remainder != 0 && opcode == Opcode::CeilDiv && !isNegative)
    ++result;
  return KILN_OK;
}

static kiln_status applyBinary(Opcode opcode, int64_t x, int64_t y,
                               int64_t &result) {
  switch (opcode) {
  case Opcode::Add:
    return checkOverflow(__builtin_add_overflow(x, y, &result));
  case Opcode::Sub:
    return checkOverflow(__builtin_sub_overflow(x, y, &result));
  case Opcode::MulSizes:
    if (x < 0 || y < 0)
      return failNegative(std::min(x, y));
    [[fallthrough]];
  case Opcode::Mul:
    return checkOverflow(__builtin_mul_overflow(x, y, &result));
  case Opcode::Min:
    result = std::min(x, y);
    break;
  case Opcode::Max:
    result = std::max(x, y);
    break;
  case Opcode::And:
    result = x & y;
    break;
  case Opcode::Or:
    result = x | y;
    break;
  case Opcode::Xor:
    result = x ^ y;
    break;
  case Opcode::Equal:
    result = x == y;
    break;
  case Opcode::Less:
    result = x < y;
    break;
  case Opcode::LessUnsigned:
    result = static_cast<uint64_t>(x) < static_cast<uint64_t>(y);
    break;
  default:
    return divide(opcode, x, y, result);
  }
  return KILN_OK;
}

static int64_t signExtend(int64_t value, size_t bits) {
  return value << (64 - bits) >> (64 - bits);
}

kiln_status Interpreter::loadInteger(int64_t buffer, int64_t index,
                                     kiln_dtype dtype, int64_t &value) {
  size_t bytes = kiln_dtype_size(dtype);
  const void *element = toAddress(buffer + index * bytes);
  value = 0;
  if (kiln_status status = copy(Direction::ToHost, &value, element, bytes))
    return status;
  if (kiln_status status = queue->synchronize())
    return status;
  if (dtype == KILN_BOOL)
    value = value != 0;
  else if (dtype < KILN_U8)
    value = signExtend(value, 8 * bytes);
  return KILN_OK;
}

static kiln_status failCheck(const Check &check, const int64_t *registers) {
  std::string message = check.text[0];
  for (size_t i = 0; i < check.values.size(); ++i)
    message += concat(registers[check.values[i]], check.text[i + 1]);
  return fail(KILN_INVALID_ARGUMENT, message);
}

kiln_status Interpreter::execute(Frame &frame,
                                 std::span<const Instruction> section) {
  int64_t *r = frame.registers.data();
  kiln_status status = KILN_OK;
  for (size_t next = 0; next < section.size() && status == KILN_OK;) {
    auto [opcode, a, b, c, d] = section[next++];
    switch (opcode) {
    case Opcode::Move:
      r[a] = r[b];
      break;
    case Opcode::Select:
      r[a] = r[b] ? r[c] : r[d];
      break;
    case Opcode::Narrow:
      r[a] = signExtend(r[b], c);
      break;
    case Opcode::Jump:
      if (a < next && cancellation.poll())
        status = cancellation.getStatus();
      next = a;
      break;
    case Opcode::JumpIfZero:
      next = r[b] == 0 ? a : next;
      break;
    case Opcode::Assert:
      status = r[a] ? KILN_OK : failCheck(frame.entry.checks[b], r);
      break;
    case Opcode::Load:
      status = loadInteger(r[b], r[c], static_cast<kiln_dtype>(d), r[a]);
      break;
    case Opcode::Copy:
      if (r[c] > 0)
        status = copy(Direction::WithinDevice, toAddress(r[a]), toAddress(r[b]),
                      r[c]);
      break;
    case Opcode::Reserve:
      status =
          reserve(frame.slots[b], r[c], "a tensor sized by the input data");
      r[a] = toRegister(frame.slots[b].data());
      break;
    case Opcode::Extend:
      status = extend(frame.slots[b], r[c], "the outputs of a loop");
      r[a] = toRegister(frame.slots[b].data());
      break;
    case Opcode::Launch:
      status = launch(frame, a);
      break;
    default:
      status = applyBinary(opcode, r[b], r[c], r[a]);
    }
  }
  return status;
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

kiln_status Interpreter::grow(Region &region, size_t bytes,
                              const char *purpose) {
  // Queued work may still use the old memory.
  if (region.memory)
    if (kiln_status status = queue->synchronize())
      return status;
  region = {};
  if (kiln_status status = device.allocate(bytes, purpose, region.memory))
    return status;
  // The CPU maps whole pages, so sizes that creep upwards seldom come here.
  size_t page = bytes < hugePageBytes ? 4096 : hugePageBytes;
  region.capacity = device.traits.usesHostMemory ? alignUp(bytes, page) : bytes;
  return KILN_OK;
}

/// Keeps the contents. Growing at least doubles the room, so that appending
/// takes linear time in all.
kiln_status Interpreter::extend(Region &region, size_t bytes,
                                const char *purpose) {
  if (bytes <= region.capacity)
    return KILN_OK;
  Region larger;
  if (kiln_status status =
          grow(larger, std::max(bytes, 2 * region.capacity), purpose))
    return status;
  if (kiln_status status = copy(Direction::WithinDevice, larger.data(),
                                region.data(), region.capacity))
    return status;
  kiln_status status = queue->synchronize();
  region = std::move(larger);
  return status;
}

/// As an argument of kernels, a draw would keep CUDA graphs from being
/// replayed. So it is copied, from memory that lasts until the queue is idle.
kiln_status Interpreter::beginDraw(Frame &frame) {
  constexpr size_t runsInFlight = 1024;
  if (sentDraws.size() == sentDraws.capacity()) {
    if (kiln_status status = sentDraws.empty() ? KILN_OK : queue->synchronize())
      return status;
    sentDraws.clear();
    sentDraws.reserve(runsInFlight);
  }
  if (kiln_status status = reserve(draw, sizeof(Draw), "the seed"))
    return status;
  frame.registers[frame.entry.drawAddress] = toRegister(draw.data());
  return copy(Direction::ToDevice, draw.data(),
              &sentDraws.emplace_back(model.getDraws().take()), sizeof(Draw));
}

//===----------------------------------------------------------------------===//
// Launches
//===----------------------------------------------------------------------===//

/// Negative if a size is, or if the product overflows.
static int64_t evaluate(const SizeProduct &product,
                        std::span<const int64_t> sizes) {
  int64_t value = product.factor;
  for (uint32_t size : product.sizes)
    if (sizes[size] < 0 || __builtin_mul_overflow(value, sizes[size], &value))
      return -1;
  return value;
}

static TensorMap evaluate(const TensorMapRecipe &recipe,
                          const KernelCall &call) {
  TensorMap map{&recipe};
  for (size_t i = 0; i < recipe.dims.size(); ++i) {
    map.dims[i] = evaluate(recipe.dims[i], call.sizes);
    if (map.dims[i] == 0)
      return {&recipe};
  }
  for (size_t i = 0; i < recipe.strides.size(); ++i)
    map.strides[i] = evaluate(recipe.strides[i], call.sizes);
  map.address = static_cast<char *>(call.buffers[recipe.buffer]) +
                evaluate(recipe.offset, call.sizes);
  return map;
}

/// The first requirement of cuTensorMapEncodeTiled that `map` breaks, or null.
static const char *findBrokenLimit(const TensorMap &map) {
  using std::ranges::any_of;
  const TensorMapRecipe &recipe = *map.recipe;
  size_t rowBytes =
      recipe.box[0] * kiln_dtype_size(static_cast<kiln_dtype>(recipe.dtype));
  uint32_t swizzle = recipe.swizzleBytes;
  if (toRegister(map.address) % 16 != 0)
    return "its address must be a multiple of 16";
  if (any_of(map.dims, [](uint64_t dim) { return dim > uint64_t{1} << 32; }))
    return "a dimension may have at most 2^32 elements";
  if (any_of(map.strides, [](uint64_t x) { return x % 16 != 0 || x >> 40; }))
    return "its strides must be multiples of 16 bytes, and less than 2^40";
  if (any_of(recipe.box, [](uint32_t x) { return x < 1 || x > 256; }))
    return "each side of a box must have 1 to 256 elements";
  if (any_of(recipe.steps, [](uint32_t x) { return x < 1 || x > 8; }))
    return "its steps must be 1 to 8";
  if (swizzle != 0 && swizzle != 32 && swizzle != 64 && swizzle != 128)
    return "its swizzle must span 32, 64 or 128 bytes";
  if (rowBytes % 16 != 0 || (swizzle != 0 && rowBytes > swizzle))
    return "a row of a box must be a multiple of 16 bytes, and fit its swizzle";
  return nullptr;
}

template <typename... Parts>
static kiln_status failLaunch(const KernelCall &call, const Parts &...parts) {
  const std::vector<std::string> &nodes = call.launch.nodes;
  return fail(KILN_INVALID_ARGUMENT, nodes.empty() ? "" : nodes[0] + ": ",
              "kernel '", call.kernel.name, "' ", parts...);
}

kiln_status Interpreter::addGridArguments(KernelCall &call) {
  if (call.tasks > INT32_MAX)
    return failLaunch(call, "needs ", call.tasks,
                      " blocks, but a grid holds at most ", INT32_MAX);
  if (kiln_status status =
          reserve(scratch, call.scratchBytes, "scratch memory"))
    return status;
  call.scratch = call.scratchBytes == 0 ? nullptr : scratch.data();

  bufferBytes.clear();
  for (const SizeProduct &bytes : call.kernel.bufferBytes)
    bufferBytes.push_back(evaluate(bytes, call.sizes));
  call.bufferBytes = bufferBytes;

  tensorMaps.clear();
  for (const TensorMapRecipe &recipe : call.kernel.tensorMaps)
    if (const char *limit =
            findBrokenLimit(tensorMaps.emplace_back(evaluate(recipe, call))))
      return failLaunch(call, "has a tensor that TMA cannot describe: ", limit);
  call.tensorMaps = tensorMaps;
  return KILN_OK;
}

static kiln_launch_state getState(const Launch &launch, const int64_t *r) {
  auto getCount = [&](size_t i) {
    return i < launch.work.size() ? r[launch.work[i]] : 0;
  };
  return {.flops = getCount(0),
          .nominal_flops = getCount(1),
          .weight_bytes = getCount(2),
          .input_bytes = getCount(3),
          .result_bytes = getCount(4),
          .result = launch.buffers.empty()
                        ? nullptr
                        : toAddress(r[launch.buffers.back()])};
}

kiln_status Interpreter::launch(const Frame &frame, size_t index) {
  const Launch &launch = frame.entry.launches[index];
  const int64_t *r = frame.registers.data();
  int64_t tasks = r[launch.tasks];
  if (tasks <= 0)
    return tasks == 0 ? KILN_OK : failNegative(tasks);
  if (r[launch.scratchBytes] < 0)
    return failNegative(r[launch.scratchBytes]);

  std::ranges::transform(launch.buffers, buffers.begin(),
                         [&](Register reg) { return toAddress(r[reg]); });
  std::ranges::transform(launch.sizes, sizes.begin(),
                         [&](Register reg) { return r[reg]; });
  KernelCall call{launch,
                  model.getVariant().kernels[launch.kernel],
                  tasks,
                  {buffers.data(), launch.buffers.size()},
                  {sizes.data(), launch.sizes.size()},
                  static_cast<size_t>(r[launch.scratchBytes])};
  call.cancellation = &cancellation;
  if (device.traits.launchesGrids)
    if (kiln_status status = addGridArguments(call))
      return status;
  if (!hook)
    return queue->launch(call);

  int64_t start = readClock(), nanoseconds = 0;
  if (kiln_status status = queue->startTimer())
    return status;
  if (kiln_status status = queue->launch(call))
    return status;
  if (kiln_status status = queue->stopTimer(nanoseconds))
    return status;
  kiln_launch_state state = getState(launch, r);
  launchState = &state;
  hook(hookData, index, start, start + nanoseconds);
  launchState = nullptr;
  return KILN_OK;
}

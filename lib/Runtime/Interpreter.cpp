// Executes host programs. The loader has checked every index in them.

#include "Interpreter.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <string>

using namespace kiln::runtime;

Interpreter::Interpreter(const Model &model, int threads)
    : model(model), pool(threads) {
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

static int64_t loadInteger(const void *buffer, int64_t index,
                           kiln_dtype dtype) {
  size_t bytes = kiln_dtype_size(dtype);
  int64_t value = 0;
  std::memcpy(&value, static_cast<const char *>(buffer) + index * bytes, bytes);
  if (dtype == KILN_BOOL)
    return value != 0;
  return dtype >= KILN_U8 ? value : signExtend(value, 8 * bytes);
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
      next = a;
      break;
    case Opcode::JumpIfZero:
      next = r[b] == 0 ? a : next;
      break;
    case Opcode::Assert:
      status = r[a] ? KILN_OK : failCheck(frame.entry.checks[b], r);
      break;
    case Opcode::Load:
      r[a] = loadInteger(toAddress(r[b]), r[c], static_cast<kiln_dtype>(d));
      break;
    case Opcode::Copy:
      if (r[c] > 0)
        std::memcpy(toAddress(r[a]), toAddress(r[b]), r[c]);
      break;
    case Opcode::Reserve:
      status = frame.slots[b].reserve(r[c], "a tensor sized by the input data");
      r[a] = toRegister(frame.slots[b].data());
      break;
    case Opcode::Extend:
      status = frame.slots[b].extend(r[c], "the outputs of a loop");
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

kiln_status Interpreter::reserveScratch(int64_t bytes) {
  if (bytes < 0)
    return failNegative(bytes);
  if (static_cast<size_t>(bytes) <= scratchStride)
    return KILN_OK;
  // Whole pages keep one core's prefetcher out of its neighbour's scratch.
  size_t stride = alignUp(bytes, 4096);
  size_t total = 0;
  scratchStride = 0;
  if (kiln_status status = checkOverflow(
          __builtin_mul_overflow(stride, getThreadCount(), &total)))
    return status;
  if (kiln_status status = scratch.reserve(total, "scratch memory"))
    return status;
  scratchStride = stride;
  return KILN_OK;
}

static int64_t readClock() {
  std::chrono::nanoseconds time =
      std::chrono::steady_clock::now().time_since_epoch();
  return time.count();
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
  if (kiln_status status = reserveScratch(r[launch.scratchBytes]))
    return status;

  std::ranges::transform(launch.buffers, buffers.begin(),
                         [&](Register reg) { return toAddress(r[reg]); });
  std::ranges::transform(launch.sizes, sizes.begin(),
                         [&](Register reg) { return r[reg]; });
  Job job{model.getKernel(launch.kernel), buffers.data(), sizes.data(),
          scratch.data(), r[launch.scratchBytes] == 0 ? 0 : scratchStride};
  if (!hook)
    return pool.run(job, tasks);

  int64_t start = readClock();
  if (kiln_status status = pool.run(job, tasks))
    return status;
  int64_t end = readClock();
  kiln_launch_state state = getState(launch, r);
  launchState = &state;
  hook(hookData, index, start, end);
  launchState = nullptr;
  return KILN_OK;
}

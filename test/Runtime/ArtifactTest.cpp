// Tests the loader, the interpreter and the C API on artifacts that are
// assembled here, so that it can reach what the compiler never writes.

#include "Harness.h"
#include "kiln/Runtime/Checksum.h"
#include "kiln/Runtime/CpuFeatures.h"
#include "kiln/Runtime/Format.h"
#include "kiln/Runtime/kiln.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <iterator>
#include <string>
#include <thread>
#include <vector>

using namespace kiln::runtime;
using Values = std::vector<int64_t>;

namespace {

/// The registers of the test programs, and their initial values.
enum : Register { Zero, One, Eight, N, M, X, Y, Z, W, T, U, Arena, Count };
constexpr int64_t weight = 100;

/// Starts as z = x + y + weight, for vectors of `n` elements.
struct Source {
  Source() {
    std::ifstream stream(KILN_TEST_KERNELS, std::ios::binary);
    code.assign(std::istreambuf_iterator<char>(stream), {});
    entry.name = "main";
    entry.registers = {0, 1, 8};
    entry.registers.resize(Count);
    entry.inputs = {{"x", KILN_I64, {{KILN_DYNAMIC, "n", N}}, X},
                    {"y", KILN_I64, {{KILN_DYNAMIC, "n", M}}, Y}};
    entry.outputs = {{"z", KILN_I64, {{KILN_DYNAMIC, "n", N}}, Z}};
    entry.weights = {{0, sizeof(weight), W}};
    entry.arenaAddress = Arena;
    entry.launches = {{0, N, Eight, {X, Y, W, Z}, {N}, {}, {"/add"}, "plain"}};
    entry.run = {{Opcode::Launch, 0}};
  }

  std::string encode() const {
    Metadata metadata{"test", states, preferred};
    Code blob{kind, arch, "generic", features, 0, code.size()};
    metadata.variants.push_back({"plain", {blob}, {{kernel}}, {entry}});
    Checksum checksum;
    checksum.add(pool);
    metadata.weightChecksum = checksum.get();
    if (hasCheckpoints)
      metadata.weightCheckpoints = checksum.getCheckpoints();
    return encodeArtifactPrefix(metadata, code, pool.size()) + pool;
  }

  std::string pool{reinterpret_cast<const char *>(&weight), sizeof(weight)};
  bool hasCheckpoints = true;
  std::string code;
  std::string kind{cpuCodeKind};
  std::string arch{getHostArch()};
  std::string kernel = "add";
  std::vector<std::string> features;
  std::vector<Variant> preferred;
  std::vector<State> states;
  Entry entry;
};

struct Session {
  explicit Session(const Source &source) {
    std::string file = source.encode();
    EXPECT(kiln_model_load_memory(file.data(), file.size(), &model) == KILN_OK);
    createContext(model);
  }
  explicit Session(const kiln_model *shared) { createContext(shared); }
  Session(const Session &) = delete;
  ~Session() {
    kiln_model_destroy(model);
    kiln_context_destroy(context);
  }

  void createContext(const kiln_model *from) {
    kiln_context_options options = {sizeof(options), 2, 0};
    EXPECT(kiln_context_create(from, &options, &context) == KILN_OK);
  }

  kiln_status set(const std::vector<kiln_tensor> &inputs) const {
    return kiln_context_set_inputs(context, 0, inputs.data(), inputs.size());
  }

  /// Leaves the output in `z`.
  kiln_status run(const Values &x, const Values &y) {
    auto n = static_cast<int64_t>(x.size());
    if (kiln_status status = set({{"y", KILN_I64, 1, &n, y.data()},
                                  {"x", KILN_I64, 1, &n, x.data()}}))
      return status;
    kiln_tensor output;
    size_t bytes = 0;
    EXPECT(kiln_context_get_output(context, 0, &output, &bytes) == KILN_OK);
    Values memory(bytes / sizeof(int64_t));
    kiln_buffer buffer = {memory.data(), bytes};
    if (kiln_status status = kiln_context_run(context, &buffer, 1))
      return status;
    EXPECT(kiln_context_get_output(context, 0, &output, &bytes) == KILN_OK);
    const auto *data = static_cast<const int64_t *>(output.data);
    z.assign(data, data + output.dims[0]);
    return KILN_OK;
  }

  bool gives(const Values &x, const Values &y, const Values &expected) {
    return run(x, y) == KILN_OK && z == expected;
  }

  kiln_model *model = nullptr;
  kiln_context *context = nullptr;
  Values z;
};

} // namespace

static bool fails(kiln_status status, const std::string &text) {
  std::string message = kiln_last_error();
  std::printf("%s\n", message.c_str());
  return status != KILN_OK && message.find(text) != std::string::npos;
}

static kiln_status load(const std::string &file) {
  kiln_model *model = nullptr;
  kiln_status status = kiln_model_load_memory(file.data(), file.size(), &model);
  EXPECT((status == KILN_OK) == (model != nullptr));
  kiln_model_destroy(model);
  return status;
}

template <typename Edit>
static kiln_status loadEdited(Edit edit) {
  Source source;
  edit(source);
  return load(source.encode());
}

static void testDamagedFiles() {
  std::string file = Source().encode();
  EXPECT(load(file) == KILN_OK);
  EXPECT(fails(load(""), "empty"));
  EXPECT(fails(load("hello"), "not a Kiln artifact"));
  EXPECT(fails(load(file + '\0'), "damaged"));
  EXPECT(fails(load(file.substr(0, file.size() - 1)), "truncated"));
  for (size_t i = 0; i < file.size(); ++i) {
    EXPECT(load(file.substr(0, i)) == KILN_BAD_ARTIFACT);
    file[i] ^= 0x10;
    EXPECT(load(file) != KILN_OK);
    file[i] ^= 0x10;
  }
  ++file[8];
  EXPECT(fails(load(file), "update Kiln"));

  kiln_model *model = nullptr;
  EXPECT(fails(kiln_model_load_file("absent.kiln", &model), "absent.kiln: "));
  EXPECT(fails(kiln_model_load_file(".", &model), "not a regular file"));
  EXPECT(fails(kiln_model_load_file(nullptr, &model), "null"));
}

static std::string makeNoise(size_t bytes) {
  std::string noise(bytes, '\0');
  for (size_t i = 0; i < bytes; ++i)
    noise[i] = static_cast<char>(i * i / 7);
  return noise;
}

static void testChecksumOfEveryLength() {
  for (size_t bytes = 0; bytes < 50; ++bytes) {
    std::string data = makeNoise(bytes);
    Checksum whole, pieces;
    whole.add(data);
    for (size_t at = 0; at < bytes; at += 11)
      pieces.add(std::string_view(data).substr(at, 11));
    EXPECT(pieces.get() == whole.get() && matchesChecksum(data, whole.get()));
    for (char &byte : data) {
      byte ^= 1;
      EXPECT(!matchesChecksum(data, whole.get()));
      byte ^= 1;
    }
  }
}

/// The files of release 0.1 have no checkpoints.
static void testDamageInLargeWeights(bool hasCheckpoints) {
  constexpr size_t piece = checkpointInterval;
  for (size_t bytes : {2 * piece, 2 * piece + 3}) {
    Source source;
    source.pool = makeNoise(bytes);
    source.hasCheckpoints = hasCheckpoints;
    std::string file = source.encode();
    EXPECT(load(file) == KILN_OK);
    for (size_t at : {size_t{0}, piece - 1, piece, piece + 9, bytes - 1}) {
      char &byte = file[file.size() - bytes + at];
      byte ^= 0x40;
      EXPECT(fails(load(file), "weights do not match"));
      byte ^= 0x40;
    }
  }
}

static int writeMemoryFile(const std::string &contents) {
  int fd = memfd_create("model", MFD_ALLOW_SEALING);
  EXPECT(write(fd, contents.data(), contents.size()) == std::ssize(contents));
  return fd;
}

static void testFileThatChangesAfterTheLoad() {
  std::string file = Source().encode();
  int fd = writeMemoryFile(file);
  kiln_model *model = nullptr;
  EXPECT(kiln_model_load_fd(fd, &model) == KILN_OK);
  Session session(model);
  EXPECT(pwrite(fd, "\1", 1, file.size() - sizeof(weight)) == 1);
  EXPECT(session.gives({1}, {2}, {103}));
  EXPECT(ftruncate(fd, 0) == 0);
  EXPECT(session.gives({1}, {2}, {103}));
  kiln_model_destroy(model);
  close(fd);
}

static void testOnlyAMappingSkipsTheWeights() {
  std::string file = Source().encode();
  ++file[file.size() - sizeof(weight)];
  int fd = writeMemoryFile(file);
  kiln_model *model = nullptr;
  EXPECT(kiln_model_map_fd(fd, nullptr, &model) == KILN_OK);
  EXPECT(Session(model).gives({1}, {2}, {104}));
  EXPECT(fails(kiln_model_verify_weights(model), "weights do not match"));
  kiln_model_destroy(model);
  EXPECT(fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SHRINK) == 0);
  EXPECT(fails(kiln_model_load_fd(fd, &model), "weights do not match"));
  close(fd);
}

static void testInvalidPrograms() {
  for (Instruction bad : {Instruction{Opcode::Add, Count},
                          {Opcode::Jump, 2},
                          {Opcode::Launch, 1},
                          {Opcode::Assert, One, 0},
                          {Opcode::Reserve, T, 0, One},
                          {Opcode::Load, T, X, Zero, KILN_F32},
                          {static_cast<Opcode>(200)}})
    EXPECT(fails(loadEdited([&](Source &s) { s.entry.run = {bad}; }),
                 "entry point 'main' is invalid"));
  EXPECT(fails(loadEdited([](Source &s) { s.entry.prepare = s.entry.run; }),
               "invalid"));
  EXPECT(fails(loadEdited([](Source &s) { s.entry.weights[0].offset = 64; }),
               "invalid"));
  EXPECT(
      fails(loadEdited([](Source &s) { s.kernel = "sub"; }), "kernel 'sub'"));
  EXPECT(fails(loadEdited([](Source &s) { s.code = "no ELF"; }), "kernels"));
}

static void testInspecting() {
  Source source;
  source.arch = "vax";
  int fd = writeMemoryFile(source.encode());
  kiln_model *model = nullptr;
  kiln_context *context = nullptr;
  EXPECT(kiln_model_inspect_fd(fd, &model) == KILN_OK);
  EXPECT(!kiln_model_get_info(model)->variant->runnable);
  EXPECT(fails(kiln_context_create(model, nullptr, &context), "inspected"));
  kiln_model_destroy(model);
  close(fd);
}

static void testTargets() {
  EXPECT(fails(loadEdited([](Source &s) { s.arch = "vax"; }), "is vax code"));
  EXPECT(fails(loadEdited([](Source &s) { s.features = {"avx9000"}; }),
               "needs avx9000, which this CPU lacks"));
  EXPECT(fails(loadEdited([](Source &s) { s.kind = "punched"; }),
               "no driver runs code of the kind 'punched'"));
  Source codeless;
  codeless.preferred = {{"empty", {}, {}, {}}};
  EXPECT(fails(loadEdited([&](Source &s) { s = codeless; }),
               "holds no code for empty"));
  Source source;
  source.features = {std::string(getHostFeatures().front())};
  source.preferred = {
      {"future", {{source.kind, source.arch, "future", {"avx9000"}}}, {}, {}}};
  EXPECT(Session(source).gives({1}, {2}, {103}));
}

static void testDescription() {
  std::string file = Source().encode();
  int fd = writeMemoryFile(file);
  kiln_model *model = nullptr;
  EXPECT(kiln_model_load_fd(fd, &model) == KILN_OK);
  close(fd);

  const kiln_model_info *info = kiln_model_get_info(model);
  EXPECT(file == std::string(static_cast<const char *>(info->file_data),
                             info->file_bytes));
  size_t index = 1;
  EXPECT(kiln_model_find_entry(model, nullptr, &index) == KILN_OK && !index);
  EXPECT(fails(kiln_model_find_entry(model, "f", &index), "it has 'main'"));
  const kiln_entry_info *entry = kiln_model_get_entry(model, 0);
  EXPECT(entry->inputs[1].dim_names[0] == std::string("n"));
  EXPECT(entry->launches[0].nodes[0] == std::string("/add"));
  EXPECT(!kiln_model_get_entry(model, 1));

  Session session(model);
  kiln_model_destroy(model);
  int launches = 0;
  auto hook = [](void *count, size_t, int64_t, int64_t) {
    ++*static_cast<int *>(count);
  };
  kiln_context_set_launch_hook(session.context, hook, &launches);
  EXPECT(session.gives({1, 2}, {3, 4}, {104, 106}) && launches == 1);
  EXPECT(session.gives({}, {}, {}) && launches == 1);
  kiln_launch_state state;
  EXPECT(fails(kiln_context_get_launch_state(session.context, &state),
               "only from a launch hook"));
}

/// Both libraries are loaded through the same descriptor number.
static void testModelsKeepTheirOwnCode() {
  Source altered;
  altered.code.replace(altered.code.find("extra=0"), 7, "extra=5");
  Session first{Source()};
  Session second(altered);
  EXPECT(first.gives({1}, {2}, {103}) && second.gives({1}, {2}, {108}));
}

static void testSharedModel() {
  Session owner{Source()};
  std::array<std::jthread, 4> callers;
  for (int64_t id = 0; id < 4; ++id)
    callers[id] = std::jthread([&owner, id] {
      Session session(owner.model);
      for (size_t i = 0; i < 200; ++i)
        EXPECT(session.gives(Values(i % 7, id), Values(i % 7, 1),
                             Values(i % 7, id + 101)));
    });
}

static void testBadArguments() {
  Session session{Source()};
  std::array<int64_t, 8> memory = {};
  int64_t dims[] = {2, 3, -1, INT64_MAX};
  kiln_tensor x = {"x", KILN_I64, 1, dims, memory.data()};
  auto setY = [&](kiln_dtype dtype, size_t rank, const int64_t *shape,
                  const void *data = nullptr) {
    return session.set({x, {"y", dtype, rank, shape, data}});
  };
  auto run = [&](void *data, size_t bytes) {
    kiln_buffer buffer = {data, bytes};
    return kiln_context_run(session.context, &buffer, 1);
  };

  EXPECT(fails(session.set({x}), "input 'y' is missing"));
  EXPECT(fails(session.set({x, x}), "input 'x' is given twice"));
  EXPECT(fails(session.set({{"q", KILN_I64, 0, nullptr, nullptr}}),
               "no input 'q'; it takes 'x', 'y'"));
  EXPECT(fails(setY(KILN_F32, 1, dims), "'y' has type f32"));
  EXPECT(fails(setY(KILN_I64, 2, dims), "[2, 3], but the model takes [n]"));
  EXPECT(fails(setY(KILN_I64, 1, nullptr), "'y' has a null dims"));
  EXPECT(
      fails(setY(KILN_I64, 1, dims + 1), "but 3 in dimension 0 of input 'y'"));
  EXPECT(fails(setY(KILN_I64, 1, dims + 2), "negative"));
  EXPECT(fails(setY(KILN_I64, 1, dims + 3), "too large"));
  EXPECT(fails(run(&memory[4], 16), "no inputs are set"));

  EXPECT(setY(KILN_I64, 1, dims) == KILN_OK);
  EXPECT(fails(run(&memory[4], 16), "input 'y' has a null data pointer"));
  EXPECT(setY(KILN_I64, 1, dims, memory.data()) == KILN_OK);
  EXPECT(fails(run(&memory[4], 15), "output 'z' needs 16 bytes"));
  EXPECT(fails(run(&memory[1], 16), "output 'z' overlaps input 'x'"));
  EXPECT(fails(run(reinterpret_cast<char *>(&memory[4]) + 1, 16), "aligned"));
  EXPECT(run(&memory[2], 16) == KILN_OK && memory[3] == weight);

  kiln_context *context = nullptr;
  kiln_context_options options = {sizeof(options), -1, 0};
  EXPECT(fails(kiln_context_create(session.model, &options, &context), "-1"));
}

static void testPrepareSection() {
  Source source;
  source.entry.registers[U] = int64_t{1} << 60;
  source.entry.checks = {{{"need fewer than 8, not ", ""}, {N}}};
  source.entry.prepare = {{Opcode::Less, T, N, Eight},
                          {Opcode::Assert, T, 0},
                          {Opcode::MulSizes, T, N, U}};
  source.entry.arenaBytes = T;
  Session session(source);
  // A refusal must not be remembered as a success for the same shapes.
  for (int i = 0; i < 2; ++i)
    EXPECT(fails(session.run(Values(9), Values(9)), "not 9 (input 'x' is [9]"));
  EXPECT(session.run({1}, {2}) == KILN_OUT_OF_MEMORY);
  EXPECT(session.gives({}, {}, {}));
}

/// Computes x[0] `opcode` y[0], and shows it in the message of a failed check.
static bool evaluates(Opcode opcode, int64_t x, int64_t y, const char *text) {
  Source source;
  source.entry.checks = {{{"=", ";"}, {T}}};
  source.entry.run = {{Opcode::Load, T, X, Zero, KILN_I64},
                      {Opcode::Load, U, Y, Zero, KILN_I64},
                      {opcode, T, T, U},
                      {Opcode::Assert, Zero, 0}};
  return fails(Session(source).run({x}, {y}), text);
}

static void testArithmetic() {
  EXPECT(evaluates(Opcode::Div, -7, 2, "=-3;"));
  EXPECT(evaluates(Opcode::Rem, -7, 2, "=-1;"));
  EXPECT(evaluates(Opcode::FloorDiv, -7, 2, "=-4;"));
  EXPECT(evaluates(Opcode::FloorDiv, -7, -2, "=3;"));
  EXPECT(evaluates(Opcode::CeilDiv, 7, 2, "=4;"));
  EXPECT(evaluates(Opcode::CeilDiv, 7, -2, "=-3;"));
  EXPECT(evaluates(Opcode::LessUnsigned, -1, 2, "=0;"));
  EXPECT(evaluates(Opcode::Div, 1, 0, "divided by zero"));
  EXPECT(evaluates(Opcode::Div, INT64_MIN, -1, "overflows"));
  EXPECT(evaluates(Opcode::Add, INT64_MAX, 1, "overflows"));
  EXPECT(evaluates(Opcode::Mul, INT64_MAX, 2, "overflows"));
  EXPECT(evaluates(Opcode::MulSizes, -2, -2, "negative"));
}

/// z holds x[0] elements, each the y[0] of the run before, kept in a state.
static void testLoopSlotAndState() {
  Source source;
  Entry &entry = source.entry;
  source.states = {{"previous", 8}};
  entry.weights = {};
  entry.states = {{0, W}};
  entry.slotCount = 1;
  entry.outputs = {{"z", KILN_I64, {{KILN_DYNAMIC, "", U}}, Z, true}};
  entry.run = {
      {Opcode::Load, U, X, Zero, KILN_I64}, {Opcode::MulSizes, T, U, Eight},
      {Opcode::Reserve, Z, 0, T},           {Opcode::JumpIfZero, 8, T},
      {Opcode::Sub, T, T, Eight},           {Opcode::Add, Arena, Z, T},
      {Opcode::Copy, Arena, W, Eight},      {Opcode::Jump, 3},
      {Opcode::Copy, W, Y, Eight}};
  Session session(source);
  EXPECT(session.gives({2}, {5}, {0, 0}));
  EXPECT(session.gives({1000}, {6}, Values(1000, 5)));
  EXPECT(session.gives({0}, {7}, {}));
  EXPECT(session.run({int64_t{1} << 58}, {8}) == KILN_OUT_OF_MEMORY);
  EXPECT(session.gives({1}, {9}, {7}));
}

int main() {
  testDamagedFiles();
  testChecksumOfEveryLength();
  testDamageInLargeWeights(/*hasCheckpoints=*/true);
  testDamageInLargeWeights(/*hasCheckpoints=*/false);
  testFileThatChangesAfterTheLoad();
  testOnlyAMappingSkipsTheWeights();
  testInvalidPrograms();
  testInspecting();
  testTargets();
  testDescription();
  testModelsKeepTheirOwnCode();
  testSharedModel();
  testBadArguments();
  testPrepareSection();
  testArithmetic();
  testLoopSlotAndState();
}

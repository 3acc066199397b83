// The contents of a `.kiln` file, shared by the compiler that writes it and the
// runtime that reads it. docs/file-format.md describes the encoding.

#pragma once

#include "kiln/Runtime/kiln.h"

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::runtime {

/// The version that is written, and the first that is read.
constexpr uint32_t formatVersion = 5, firstFormatVersion = 4;

/// The alignment of weights, arena offsets and scratch.
constexpr uint64_t bufferAlignment = 64;

/// Every kind of code exports each kernel as this prefix and its name.
constexpr std::string_view kernelSymbolPrefix = "kiln_";

/// An index into a program's int64 registers. They hold sizes and addresses.
using Register = uint32_t;

/// Below, `a` to `d` are the registers that an instruction's operands name, and
/// `#b` is an operand's own value. Overflow and division by zero end the run.
enum class Opcode : uint8_t {
  Move,         ///< a = b
  Add,          ///< a = b + c
  Sub,          ///< a = b - c
  Mul,          ///< a = b * c
  MulSizes,     ///< a = b * c, where neither may be negative
  Div,          ///< a = b / c, rounded towards zero
  FloorDiv,     ///< a = b / c, rounded down
  CeilDiv,      ///< a = b / c, rounded up
  Rem,          ///< a = b % c, with the sign of b
  Min,          ///< a = min(b, c)
  Max,          ///< a = max(b, c)
  And,          ///< a = b & c
  Or,           ///< a = b | c
  Xor,          ///< a = b ^ c
  Equal,        ///< a = b == c
  Less,         ///< a = b < c
  LessUnsigned, ///< a = b < c, both taken as unsigned
  Select,       ///< a = b ? c : d
  Narrow,       ///< a = the low #c bits of b, sign-extended
  Jump,         ///< continue at instruction #a of this section
  JumpIfZero,   ///< the same, if b == 0
  Assert,       ///< fail with checks[#b] if a == 0
  Load,         ///< a = element c of the integers of kiln_dtype #d at address b
  Copy,         ///< copy c bytes from address b to address a
  Reserve,      ///< a = the address of slot #b, grown to hold c bytes
  Launch,       ///< run launches[#a] to completion
  Extend,       ///< like Reserve, but the slot keeps its contents
};

struct Instruction {
  Opcode opcode = Opcode::Move;
  uint32_t a = 0, b = 0, c = 0, d = 0;
};

struct Dimension {
  /// KILN_DYNAMIC unless it is known at compile time.
  int64_t size = 0;
  std::string name;
  /// Written by the runtime for an input, and by the program for an output.
  Register value = 0;
};

/// An input or an output.
struct Tensor {
  std::string name;
  /// A kiln_dtype.
  uint32_t dtype = 0;
  std::vector<Dimension> dims;
  Register address = 0;
  /// The `run` section, not the caller, provides this output's sizes and
  /// memory.
  bool dataDependent = false;
};

/// The message of a failed assertion: text[0], values[0], text[1] and so on.
struct Check {
  std::vector<std::string> text;
  std::vector<Register> values;
};

struct Launch {
  /// An index into `Variant::kernels`.
  uint32_t kernel = 0;
  Register tasks = 0;
  Register scratchBytes = 0;
  std::vector<Register> buffers;
  std::vector<Register> sizes;
  /// The counts of `kiln_launch_state`, in its order. Those left out are 0.
  std::vector<Register> work;
  std::vector<std::string> nodes;
  std::string schedule;
};

/// A part of the weight pool, and the register that receives its address.
struct Weight {
  uint64_t offset = 0;
  uint64_t bytes = 0;
  Register address = 0;
};

/// A use of `Metadata::states[state]`.
struct StateUse {
  uint32_t state = 0;
  Register address = 0;
  /// Receives the number of rows, if the state has rows.
  Register rows = 0;
};

/// What the random numbers of one run depend on.
struct Draw {
  uint64_t seed = 0;
  /// The runs that have drawn since the seed was set.
  uint64_t run = 0;
};

struct Entry {
  std::string name;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  /// The initial value of every register, which is where constants come from.
  std::vector<int64_t> registers;
  std::vector<Weight> weights;
  std::vector<StateUse> states;
  std::vector<Check> checks;
  std::vector<Launch> launches;
  uint32_t slotCount = 0;
  /// Set by `prepare`.
  Register arenaBytes = 0;
  /// Set by the runtime before `run`.
  Register arenaAddress = 0;
  /// Depends on the input shapes alone, so it is skipped while they repeat.
  std::vector<Instruction> prepare;
  /// Must leave the registers that `prepare` reads or writes as they are.
  std::vector<Instruction> run;
  /// Whether it draws random numbers. `drawAddress` then receives the address
  /// of a `Draw`.
  bool isRandom = false;
  Register drawAddress = 0;
};

/// A constant times some of a launch's sizes.
struct SizeProduct {
  int64_t factor = 0;
  /// Positions in `Launch::sizes`.
  std::vector<uint32_t> sizes = {};
};

constexpr size_t maxTensorMapRank = 5;

/// How to describe a buffer to TMA, in tiled mode with no interleaving. Lists
/// start with the innermost dimension. Elements out of bounds read as zero.
struct TensorMapRecipe {
  /// A position in `Launch::buffers`.
  uint32_t buffer = 0;
  /// A kiln_dtype.
  uint32_t dtype = 0;
  /// The bytes between the start of the buffer and the first element.
  SizeProduct offset = {};
  std::vector<SizeProduct> dims;
  /// In bytes, for every dimension but the innermost, which is dense.
  std::vector<SizeProduct> strides;
  /// The elements that one copy spans in each dimension.
  std::vector<uint32_t> box;
  /// A copy takes every `steps[i]`th element of the box. Empty means all.
  std::vector<uint32_t> steps = {};
  /// 0, 32, 64 or 128.
  uint32_t swizzleBytes = 0;
};

/// A row of the kernel table. A CPU kernel has only a name.
struct KernelInfo {
  std::string name;
  /// In one block.
  uint32_t threads = 0;
  /// Of dynamic shared memory.
  uint32_t sharedBytes = 0;
  /// The size of each buffer, which lets the emulator see an access that strays
  /// from one tensor of the arena into the next. May be empty.
  std::vector<SizeProduct> bufferBytes = {};
  std::vector<TensorMapRecipe> tensorMaps = {};
};

/// The kinds of code that Kiln's own targets write and its own drivers run: an
/// ELF shared object, one module of PTX, and a shared object of
/// `emulator::Image`s.
constexpr std::string_view cpuCodeKind = "cpu", ptxCodeKind = "ptx",
                           emulatorCodeKind = "emulator";

/// A blob that holds all kernels of a variant, in a form that only the drivers
/// of its kind understand.
struct Code {
  std::string kind;
  /// As in "x86_64", "znver4" and "avx2", or "nvptx64" and "sm_80". The driver
  /// judges from these whether its device can run the code.
  std::string arch;
  std::string processor = {};
  std::vector<std::string> features = {};
  /// Where the blob lies in the file's code section.
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

/// The model as it was compiled for one target.
struct Variant {
  /// The name to give `--target` for this variant.
  std::string target;
  /// Never empty. The first is for the target itself, and any others run the
  /// same kernels elsewhere, as on an emulator.
  std::vector<Code> code;
  std::vector<KernelInfo> kernels;
  std::vector<Entry> entries;

  /// Null if there is none.
  const Code *findCode(std::string_view kind) const {
    for (const Code &each : code)
      if (each.kind == kind)
        return &each;
    return nullptr;
  }
};

/// Memory that each context owns and keeps between runs.
struct State {
  std::string name;
  uint64_t bytes = 0;
  /// Whether `bytes` is for one row, of as many as the caller asks for.
  bool hasRows = false;
  /// What a reset gives it: all of its bytes, or none for zeros.
  std::string initial = {};
  /// If not empty, what a new context starts with instead.
  std::string saved = {};
};

/// Something that the model's source says about it, such as its tokenizer.
struct Property {
  std::string name;
  std::string value;
};

struct Metadata {
  std::string compilerVersion;
  std::vector<State> states;
  /// In order of preference: the first that the device can run is loaded.
  std::vector<Variant> variants;
  std::vector<Property> properties = {};
  uint64_t weightChecksum = 0;
  uint64_t seed = 0;
  /// All those of that checksum, or none. They are stored after the code.
  std::vector<uint64_t> weightCheckpoints = {};
};

/// Everything that comes before a weight pool of `weightBytes` in the file.
std::string encodeArtifactPrefix(const Metadata &metadata,
                                 std::string_view code, uint64_t weightBytes);

/// A decoded file. The spans point into it.
struct Artifact {
  uint32_t version = formatVersion;
  Metadata metadata;
  std::span<const char> code;
  std::span<const char> weights;

  std::span<const char> getBytes(const Code &blob) const {
    return code.subspan(blob.offset, blob.bytes);
  }
};

/// If `file` is one of those that get mistaken for a model, says which and what
/// to do. Otherwise null.
const char *describeForeignFile(std::string_view file);

/// Enough of a file's start to tell what it is.
constexpr size_t fileStartBytes = 256;

bool startsLikeArtifact(std::string_view start);

/// Checks the header at the `start` of a file of `fileBytes`, and gives the
/// number of bytes before the weights.
kiln_status measurePrefix(std::span<const char> start, uint64_t fileBytes,
                          uint64_t &prefixBytes);

/// Decodes `file`, and checks every offset and index in it, and the checksum of
/// all but the weights.
kiln_status decodeArtifact(std::span<const char> file, Artifact &artifact);

} // namespace kiln::runtime

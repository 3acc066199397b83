// Whatever the bytes, the loader refuses them or gives a model that is safe to
// describe and to prepare for a run. Kernels are trusted, so none is loaded.

#include "Harness.h"
#include "kiln/Runtime/Checksum.h"
#include "kiln/Runtime/Format.h"
#include "kiln/Runtime/generate.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <vector>

using namespace kiln::runtime;

/// A file around `metadata`, with a checksum that no mutation would hit upon.
static std::string wrap(std::string_view metadata) {
  constexpr uint64_t codeBytes = 1 << 15, weightBytes = 1 << 12;
  // Where docs/file-format.md puts these fields.
  constexpr size_t checksumAt = 16, sizesAt = 24, headerBytes = 56;
  std::string file = encodeArtifactPrefix({}, "", 0).substr(0, headerBytes);
  file += metadata;
  file.resize((file.size() + codeBytes + bufferAlignment) & -bufferAlignment);
  std::array sizes = {metadata.size(), codeBytes, file.size(), weightBytes};
  std::memcpy(&file[sizesAt], sizes.data(), sizeof(sizes));
  Checksum checksum;
  checksum.add(std::span(file).subspan(sizesAt));
  uint64_t sum = checksum.get();
  std::memcpy(&file[checksumAt], &sum, sizeof(sum));
  return file.append(weightBytes, '\0');
}

/// Leaves nothing to load or launch, and no loop that might not end.
static void disarm(Variant &variant) {
  variant.kernels.clear();
  variant.code.front().kind = cpuCodeKind;
  for (Entry &entry : variant.entries) {
    entry.launches.clear();
    entry.run.clear();
    entry.slotCount = 0;
    for (uint32_t next = 1; Instruction &instruction : entry.prepare) {
      if (instruction.opcode == Opcode::Jump ||
          instruction.opcode == Opcode::JumpIfZero)
        instruction.a = std::max(instruction.a, next);
      ++next;
    }
  }
}

static void prepare(const kiln_model *model, kiln_context *context,
                    size_t index, int64_t dynamicSize) {
  const kiln_entry_info &entry = *kiln_model_get_entry(model, index);
  std::vector<std::vector<int64_t>> shapes(entry.input_count);
  std::vector<kiln_tensor> inputs;
  for (const kiln_tensor_info &input :
       std::span(entry.inputs, entry.input_count)) {
    std::vector<int64_t> &dims = shapes[inputs.size()];
    dims.assign(input.dims, input.dims + input.rank);
    std::ranges::replace(dims, KILN_DYNAMIC, dynamicSize);
    inputs.push_back(
        {input.name, input.dtype, input.rank, dims.data(), nullptr});
  }
  if (kiln_context_set_inputs(context, index, inputs.data(), inputs.size()))
    return;
  kiln_tensor output;
  for (size_t i = 0; i < entry.output_count; ++i)
    EXPECT(kiln_context_get_output(context, i, &output, nullptr) == KILN_OK);
}

static void use(const kiln_model *model) {
  kiln_generator *generator = nullptr;
  kiln_generator_create(model, nullptr, &generator);
  kiln_generator_destroy(generator);

  kiln_context_options options = {sizeof(options), /*threads=*/1, /*flags=*/0};
  kiln_context *context = nullptr;
  if (kiln_context_create(model, &options, &context))
    return;
  kiln_context_reset_state(context, /*rows=*/3);
  for (size_t i = 0; i < kiln_model_get_info(model)->entry_count; ++i)
    for (int64_t size : {int64_t{0}, int64_t{5}, int64_t{1} << 31})
      prepare(model, context, i, size);
  kiln_context_destroy(context);
}

static void load(std::span<const char> file) {
  Artifact artifact;
  if (decodeArtifact(file, artifact))
    return;
  std::ranges::for_each(artifact.metadata.variants, disarm);
  Checksum checksum;
  checksum.add(artifact.weights);
  artifact.metadata.weightChecksum = checksum.get();
  artifact.metadata.weightCheckpoints = checksum.getCheckpoints();
  std::string safe = encodeArtifactPrefix(
      artifact.metadata, {artifact.code.data(), artifact.code.size()},
      artifact.weights.size());
  safe.append(artifact.weights.begin(), artifact.weights.end());
  kiln_model *model = nullptr;
  kiln_status status = kiln_model_load_memory(safe.data(), safe.size(), &model);
  EXPECT(status == KILN_OK || status == KILN_UNSUPPORTED);
  if (model)
    use(model);
  kiln_model_destroy(model);
}

/// An input counts both as a whole file and as the metadata of one.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  std::string_view bytes(reinterpret_cast<const char *>(data), size);
  load(bytes);
  load(wrap(bytes));
  return 0;
}

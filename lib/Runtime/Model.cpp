// Loads an artifact, and implements the model half of the C API.

#include "Model.h"

#include "kiln/Runtime/CpuFeatures.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string_view>
#include <utility>

using namespace kiln::runtime;

namespace {
struct OwnedFd {
  explicit OwnedFd(int fd) : fd(fd) {}
  OwnedFd(const OwnedFd &) = delete;
  OwnedFd &operator=(const OwnedFd &) = delete;
  ~OwnedFd() {
    if (fd >= 0)
      close(fd);
  }
  int fd;
};
} // namespace

Model::~Model() {
  if (library)
    dlclose(library);
}

kiln_status Model::loadFile(int fd) {
  struct stat facts = {};
  if (fstat(fd, &facts) != 0)
    return failSystemCall("cannot read the file", errno);
  if (!S_ISREG(facts.st_mode))
    return fail(KILN_SYSTEM_ERROR, "not a regular file");
  if (facts.st_size != 0)
    if (kiln_status status = file.mapFile(fd, facts.st_size))
      return status;
  return load(facts.st_size);
}

kiln_status Model::loadCopy(std::span<const char> bytes) {
  if (kiln_status status = file.reserve(bytes.size(), "the model"))
    return status;
  std::ranges::copy(bytes, file.data());
  return load(bytes.size());
}

kiln_status Model::load(size_t fileBytes) {
  if (kiln_status status = decodeArtifact({file.data(), fileBytes}, artifact))
    return status;
  if (kiln_status status = chooseVariant())
    return status;
  if (kiln_status status = loadKernels())
    return status;
  describe(fileBytes);
  return KILN_OK;
}

/// Why this machine cannot run `variant`; empty if it can.
static std::string findObstacle(const Variant &variant,
                                std::span<const std::string_view> present) {
  if (variant.isForGpu())
    return "is for a GPU";
  if (variant.arch != getHostArch())
    return concat("is ", variant.arch, " code, and this machine is ",
                  getHostArch());
  std::string missing;
  for (const std::string &feature : variant.features)
    if (std::ranges::find(present, feature) == present.end())
      missing += concat(missing.empty() ? "" : ", ", feature);
  return missing.empty() ? ""
                         : concat("needs ", missing, ", which this CPU lacks");
}

kiln_status Model::chooseVariant() {
  std::vector<std::string_view> present = getHostFeatures();
  std::string reasons;
  for (const Variant &candidate : artifact.metadata.variants) {
    std::string obstacle = findObstacle(candidate, present);
    if (obstacle.empty() && !variant)
      variant = &candidate;
    reasons += concat("the code for '", candidate.target, "' ", obstacle, "; ");

    std::string &features = featureLists.emplace_back();
    for (const std::string &feature : candidate.features)
      features += concat(features.empty() ? "" : ",", feature);
    variantInfos.push_back({candidate.target.c_str(), candidate.arch.c_str(),
                            candidate.cpu.c_str(), features.c_str(),
                            candidate.codeBytes, obstacle.empty()});
  }
  if (!variant && canRun())
    return fail(KILN_UNSUPPORTED, reasons,
                "compile the model for this machine");
  if (!variant)
    variant = &artifact.metadata.variants.front();
  return KILN_OK;
}

/// dlopen returns a library that is already loaded under the same path, and
/// descriptor numbers are reused. So this spells the file's inode into the
/// path, in steps that lead nowhere.
static std::string getUniquePath(int fd, uint64_t inode) {
  std::string path = "/proc/self/fd/";
  for (; inode != 0; inode >>= 1)
    path += inode & 1 ? "./" : "/";
  return concat(path, fd);
}

static kiln_status openLibrary(std::span<const char> code, void *&library) {
  OwnedFd memory(memfd_create("kiln-kernels", MFD_CLOEXEC));
  struct stat facts = {};
  if (memory.fd < 0 || fstat(memory.fd, &facts) != 0)
    return failSystemCall("cannot load the kernels", errno);
  while (!code.empty()) {
    ssize_t written = write(memory.fd, code.data(), code.size());
    if (written < 0 && errno != EINTR)
      return failSystemCall("cannot load the kernels", errno);
    code = code.subspan(std::max<ssize_t>(written, 0));
  }
  library = dlopen(getUniquePath(memory.fd, facts.st_ino).c_str(),
                   RTLD_NOW | RTLD_LOCAL);
  if (!library)
    return fail(KILN_SYSTEM_ERROR, "cannot load the kernels: ", dlerror());
  return KILN_OK;
}

kiln_status Model::loadKernels() {
  if (!canRun() || variant->kernels.empty())
    return KILN_OK;
  if (kiln_status status = openLibrary(
          artifact.code.subspan(variant->codeOffset, variant->codeBytes),
          library))
    return status;
  for (const KernelInfo &kernel : variant->kernels) {
    const std::string &name = kernel.name;
    void *symbol = dlsym(library, concat(kernelSymbolPrefix, name).c_str());
    if (!symbol)
      return fail(KILN_BAD_ARTIFACT, "the file is damaged: kernel '", name,
                  "' is missing");
    kernels.push_back(reinterpret_cast<Kernel>(symbol));
  }
  return KILN_OK;
}

const kiln_tensor_info *Model::describe(std::span<const Tensor> tensors) {
  auto &infos = tensorArrays.emplace_back();
  for (const Tensor &tensor : tensors) {
    auto &sizes = sizeArrays.emplace_back();
    auto &names = nameArrays.emplace_back();
    for (const Dimension &dim : tensor.dims) {
      sizes.push_back(dim.size);
      names.push_back(dim.name.c_str());
    }
    infos.push_back({tensor.name.c_str(), static_cast<kiln_dtype>(tensor.dtype),
                     sizes.size(), sizes.data(), names.data(),
                     tensor.dataDependent});
  }
  return infos.data();
}

const kiln_launch_info *Model::describe(std::span<const Launch> launches) {
  auto &infos = launchArrays.emplace_back();
  for (const Launch &launch : launches) {
    auto &nodes = nameArrays.emplace_back();
    for (const std::string &node : launch.nodes)
      nodes.push_back(node.c_str());
    infos.push_back({variant->kernels[launch.kernel].name.c_str(), nodes.data(),
                     nodes.size(), launch.schedule.c_str()});
  }
  return infos.data();
}

void Model::describe(size_t fileBytes) {
  for (const Entry &entry : variant->entries)
    entryInfos.push_back({entry.name.c_str(), describe(entry.inputs),
                          entry.inputs.size(), describe(entry.outputs),
                          entry.outputs.size(), describe(entry.launches),
                          entry.launches.size()});
  info = {.format_version = formatVersion,
          .compiler_version = artifact.metadata.compilerVersion.c_str(),
          .variants = variantInfos.data(),
          .variant_count = variantInfos.size(),
          .variant = &variantInfos[variant - artifact.metadata.variants.data()],
          .weight_bytes = artifact.weights.size(),
          .entry_count = entryInfos.size(),
          .file_data = file.data(),
          .file_bytes = fileBytes};
}

//===----------------------------------------------------------------------===//
// C API
//===----------------------------------------------------------------------===//

using enum Model::Purpose;

template <typename Loader>
static kiln_status createModel(kiln_model **result, Model::Purpose purpose,
                               Loader load) {
  if (!result)
    return fail(KILN_INVALID_ARGUMENT, "the place for the model is null");
  *result = nullptr;
  auto model = std::make_shared<Model>(purpose);
  if (kiln_status status = load(*model))
    return status;
  *result = new kiln_model{std::move(model)};
  return KILN_OK;
}

static kiln_status openFile(const char *path, Model::Purpose purpose,
                            kiln_model **model) {
  return createModel(model, purpose, [&](Model &loaded) {
    if (!path)
      return fail(KILN_INVALID_ARGUMENT, "the model's path is null");
    // Without O_NONBLOCK, a named pipe would hang here and not be refused.
    OwnedFd file(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    kiln_status status = file.fd < 0
                             ? failSystemCall("cannot open the file", errno)
                             : loaded.loadFile(file.fd);
    return status ? fail(status, path, ": ", kiln_last_error()) : KILN_OK;
  });
}

kiln_status kiln_model_load_file(const char *path, kiln_model **model) {
  return openFile(path, Run, model);
}

kiln_status kiln_model_inspect_file(const char *path, kiln_model **model) {
  return openFile(path, Inspect, model);
}

kiln_status kiln_model_load_fd(int fd, kiln_model **model) {
  return createModel(model, Run,
                     [&](Model &loaded) { return loaded.loadFile(fd); });
}

kiln_status kiln_model_inspect_fd(int fd, kiln_model **model) {
  return createModel(model, Inspect,
                     [&](Model &loaded) { return loaded.loadFile(fd); });
}

kiln_status kiln_model_load_memory(const void *data, size_t size,
                                   kiln_model **model) {
  return createModel(model, Run, [&](Model &loaded) {
    if (!data && size != 0)
      return fail(KILN_INVALID_ARGUMENT, "the model's data is null");
    return loaded.loadCopy({static_cast<const char *>(data), size});
  });
}

void kiln_model_destroy(kiln_model *model) { delete model; }

const kiln_model_info *kiln_model_get_info(const kiln_model *model) {
  return model ? &model->model->getInfo() : nullptr;
}

const kiln_entry_info *kiln_model_get_entry(const kiln_model *model,
                                            size_t entry) {
  if (!model || entry >= model->model->getEntryInfos().size())
    return nullptr;
  return &model->model->getEntryInfos()[entry];
}

kiln_status kiln_model_find_entry(const kiln_model *model, const char *name,
                                  size_t *entry) {
  if (!model || !entry)
    return fail(KILN_INVALID_ARGUMENT,
                "the model or the place for the entry point is null");
  std::span<const Entry> entries = model->model->getEntries();
  if (!name)
    name = entries.size() == 1 ? entries[0].name.c_str() : "main";
  auto found = std::ranges::find(entries, name, &Entry::name);
  if (found == entries.end())
    return fail(KILN_INVALID_ARGUMENT, "the model has no entry point '", name,
                "'; it has ", listNames(entries));
  *entry = found - entries.begin();
  return KILN_OK;
}

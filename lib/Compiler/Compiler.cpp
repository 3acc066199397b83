// Drives one compile: schedules the model for each target, and takes the
// artifact from the cache or else finishes it.

#include "kiln/Compiler/Compiler.h"
#include "Cache.h"
#include "Calibration.h"
#include "Compilation.h"
#include "kiln/Compiler/ArtifactWriter.h"
#include "kiln/Compiler/Errors.h"
#include "kiln/Compiler/Files.h"
#include "kiln/Compiler/Snapshot.h"
#include "kiln/Target/CpuTarget.h"
#include "kiln/Target/GpuTarget.h"

#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CrashRecoveryContext.h"

#include <future>
#include <map>

#include <malloc.h>

namespace kiln {

using Compilations = SmallVector<Compilation::Owner>;

/// The names in `list`, best first, as the loader takes the first that it can
/// run. It would never reach one that needs the same as an earlier one.
static llvm::Expected<SmallVector<std::string, 1>> rankTargets(StringRef list) {
  auto getRank = [](const CpuTarget &target) {
    return std::pair(target.vectorBytes, target.getFeatureNames().size());
  };
  SmallVector<CpuTarget, 1> targets;
  std::map<int, StringRef, std::greater<>> gpus;
  for (StringRef name : llvm::split(list, ',')) {
    if (isGpuName(name.trim())) {
      llvm::Expected<GpuTarget> gpu = lookupGpuTarget(name.trim());
      if (!gpu)
        return gpu.takeError();
      gpus[gpu->computeCapability] = gpu->name;
      continue;
    }
    CpuTarget target;
    if (llvm::Error error = lookupCpuTarget(name.trim()).moveInto(target))
      return error;
    auto needsTheSame = [&](const CpuTarget &other) {
      return other.triple == target.triple && other.features == target.features;
    };
    auto isWorse = [&](const CpuTarget &other) {
      return getRank(other) < getRank(target);
    };
    if (llvm::none_of(targets, needsTheSame))
      targets.insert(llvm::find_if(targets, isWorse), target);
  }
  SmallVector<std::string, 1> names(llvm::make_second_range(gpus));
  for (const CpuTarget &target : targets)
    names.push_back(target.name);
  return names;
}

static llvm::Expected<ArtifactContents> finish(const ModelSource &source,
                                               Compilations &compilations) {
  SmallVector<CompiledCode, 1> variants;
  for (Compilation::Owner &compilation : compilations)
    if (llvm::Error error =
            compilation->generateCode().moveInto(variants.emplace_back()))
      return error;
  TimingScope scope = compilations.front()->time("Lay out the artifact");
  std::optional<llvm::Expected<ArtifactContents>> artifact;
  if (!llvm::CrashRecoveryContext().RunSafely(
          [&] { artifact = layOutArtifact(variants); }))
    return errorIn(source.path,
                   "internal failure in the artifact writer: it "
                   "crashed\nThis is a bug in Kiln; please report it.");
  if (!*artifact)
    return errorIn(source.path, artifact->takeError());
  return std::move(*artifact);
}

static std::optional<CacheEntry> findEntry(const Cache &cache,
                                           Compilations &compilations) {
  TimingScope scope = compilations.front()->time("Compute the cache key");
  SmallVector<CacheInput> inputs;
  for (Compilation::Owner &compilation : compilations)
    inputs.push_back({compilation->getModule(), compilation->getTarget()});
  return cache.getEntry(inputs);
}

static llvm::Error writeArtifact(const ModelSource &source,
                                 Compilations &compilations, const Cache &cache,
                                 raw_ostream &os) {
  for (Compilation::Owner &compilation : compilations)
    if (llvm::Error error = compilation->schedule())
      return error;
  if (source.snapshot.use_count() == 1)
    source.snapshot->releaseArrays();
  std::optional<CacheEntry> entry = findEntry(cache, compilations);
  if (entry) {
    TimingScope scope = compilations.front()->time("Read the cache");
    if (entry->copyTo(os))
      return llvm::Error::success();
  }
  llvm::Expected<ArtifactContents> artifact = finish(source, compilations);
  if (!artifact)
    return artifact.takeError();
  TimingScope scope = compilations.front()->time("Write the artifact");
  // Both copies spend their time waiting for fresh pages, so they overlap well.
  std::future<void> stored;
  if (entry)
    stored = std::async([&] { entry->store(*artifact); });
  os.reserveExtraSpace(artifact->bytes);
  artifact->write(os);
  if (entry)
    stored.get();
  return llvm::Error::success();
}

llvm::Error compile(const ModelSource &given, const CompileOptions &options,
                    raw_ostream &os) {
  ModelSource source = given.withSnapshot();
  auto targets = rankTargets(options.target);
  if (!targets)
    return errorIn(source.path, targets.takeError());
  llvm::scope_exit done([&] { options.reportProgress(""); });
  llvm::Expected<CompileOptions> planned = planQuantization(source, options);
  if (!planned)
    return planned.takeError();
  Compilations compilations;
  for (const std::string &target : *targets)
    compilations.push_back(Compilation::create(source, *planned, target));

  if (options.emit != CompileOptions::Emit::Kiln || emitsMLIR(options)) {
    if (compilations.size() > 1)
      return errorIn(source.path, "only a .kiln file can hold several targets; "
                                  "give one of " +
                                      options.target);
    return compilations.front()->print(os);
  }
  llvm::Expected<Cache> cache =
      options.useCache && !options.probe ? Cache::open() : Cache();
  if (!cache)
    return errorIn(source.path, cache.takeError());
  return writeArtifact(source, compilations, *cache, os);
}

llvm::Expected<std::vector<NodeTensor>>
listTensors(const ModelSource &source, const CompileOptions &options) {
  return Compilation::create(source, options, options.target)->listTensors();
}

llvm::Expected<int> compileToMemoryFile(const ModelSource &source,
                                        const CompileOptions &options) {
  llvm::Expected<int> fd = writeMemoryFile(source.path, [&](raw_ostream &os) {
    return compile(source, options, os);
  });
  // The heap would keep the freed weights, a second copy, while the model runs.
  malloc_trim(0);
  return fd;
}

llvm::Error compileToFile(const ModelSource &given,
                          const CompileOptions &options, StringRef path) {
  ModelSource source = given.withSnapshot();
  if (llvm::Error error = checkIsNoInput(path, listSourceFiles(source)))
    return error;
  return writeFileAtomically(
      path, [&](raw_ostream &os) { return compile(source, options, os); });
}

} // namespace kiln

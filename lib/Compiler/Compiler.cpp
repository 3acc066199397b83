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

#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CrashRecoveryContext.h"

#include <future>

#include <malloc.h>

namespace kiln {

using Compilations = SmallVector<Compilation::Owner>;

llvm::Expected<std::shared_ptr<const TargetRegistry>>
loadTargets(ArrayRef<std::string> plugins) {
  auto targets = std::make_shared<TargetRegistry>(getBuiltinTargets());
  for (const std::string &path : plugins)
    if (llvm::Error error = targets->addPlugin(path))
      return error;
  return targets;
}

const TargetRegistry &CompileOptions::getTargets() const {
  return targets ? *targets : getBuiltinTargets();
}

/// The names in `options.target`, best first, as the loader takes the first
/// that it can run. It would never reach one that needs the same as an earlier
/// one.
static llvm::Expected<SmallVector<StringRef>>
rankTargets(const CompileOptions &options) {
  using Named = std::pair<StringRef, std::unique_ptr<Target>>;
  SmallVector<Named> ranked;
  for (StringRef name : llvm::split(options.target, ',')) {
    std::unique_ptr<Target> target;
    if (llvm::Error error =
            options.getTargets().create(name.trim()).moveInto(target))
      return error;
    auto needsTheSame = [&](const Named &other) {
      return other.second->info.requirements == target->info.requirements;
    };
    auto *firstWorse = llvm::find_if(ranked, [&](const Named &other) {
      return other.second->info.rank < target->info.rank;
    });
    if (llvm::none_of(ranked, needsTheSame))
      ranked.insert(firstWorse, {name.trim(), std::move(target)});
  }
  return llvm::to_vector(llvm::make_first_range(ranked));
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
    inputs.push_back(
        {compilation->getModule(), compilation->getTarget().info.fingerprint});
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
  auto targets = rankTargets(options);
  if (!targets)
    return errorIn(source.path, targets.takeError());
  llvm::scope_exit done([&] { options.reportProgress(""); });
  llvm::Expected<CompileOptions> planned = planQuantization(source, options);
  if (!planned)
    return planned.takeError();
  Compilations compilations;
  for (StringRef target : *targets)
    compilations.push_back(Compilation::create(source, *planned, target));

  if (options.emit != "kiln" || emitsMLIR(options)) {
    if (compilations.size() > 1)
      return errorIn(source.path, "only a .kiln file can hold several targets; "
                                  "give one of " +
                                      options.target);
    return compilations.front()->print(os);
  }
  llvm::Expected<Cache> cache = options.useCache && !options.probe
                                    ? Cache::open(options.getTargets())
                                    : Cache();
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

// Keeps a choice in the place of a schedule, under a key that no kernel of a
// model can have.

#include "kiln/Compiler/Choices.h"
#include "TuningRecords.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/xxhash.h"

namespace kiln {

/// The key, and a record that still lacks the choice.
static llvm::Expected<std::pair<std::string, TuningRecord>>
describeQuestion(const Question &question, const CompileOptions &options) {
  std::unique_ptr<Target> target, host;
  const TargetRegistry &targets = options.getTargets();
  if (llvm::Error error = targets.create(options.target).moveInto(target))
    return error;
  if (llvm::Error error = targets.create("native").moveInto(host))
    return error;
  std::string text = llvm::join_items(
      '\n', question.kernel, question.signature, question.context, KILN_VERSION,
      target->info.fingerprint, host->info.fingerprint);
  auto [low, high] = llvm::xxh3_128bits(llvm::arrayRefFromStringRef(text));
  TuningRecord record;
  record.kernel = question.kernel;
  record.signature = question.signature;
  record.cpu = target->info.processor;
  return std::pair(llvm::formatv("jit-{0:x-16}{1:x-16}", high, low).str(),
                   record);
}

llvm::Expected<std::string> readChoice(const Question &question,
                                       const CompileOptions &options) {
  auto described = describeQuestion(question, options);
  if (!described)
    return described.takeError();
  llvm::Expected<TuningFile::Records> records = TuningFile(options).read();
  if (!records)
    return records.takeError();
  return (*records)[described->first].schedule;
}

llvm::Error writeChoice(const Question &question, StringRef choice,
                        const CompileOptions &options) {
  auto described = describeQuestion(question, options);
  if (!described)
    return described.takeError();
  described->second.schedule = choice;
  return TuningFile(options).update([&](TuningFile::Records &records) {
    records[described->first] = described->second;
  });
}

} // namespace kiln

// kiln-emulate KERNEL.ll LAUNCH.json: recompiles the kernel `kiln_test` and
// launches it once on the emulator, with no model around it. Buffers are files,
// which it changes in place. It prints the counters.

#include "kiln/Backends/GPU/Recompile.h"
#include "kiln/Emulator/Counters.h"
#include "kiln/Runtime/Driver.h"

#include "llvm/IR/LLVMContext.h"
#include "llvm/IR/Module.h"
#include "llvm/IRReader/IRReader.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/SourceMgr.h"

#include <cstdlib>
#include <deque>

using namespace kiln;
using namespace kiln::runtime;
namespace json = llvm::json;

static void check(kiln_status status) {
  if (status == KILN_OK)
    return;
  llvm::errs() << kiln_last_error() << "\n";
  std::exit(1);
}

static std::vector<int64_t> getIntegers(const json::Object &object,
                                        llvm::StringRef key) {
  std::vector<int64_t> integers;
  for (const json::Value &value : *object.getArray(key))
    integers.push_back(*value.getAsInteger());
  return integers;
}

/// Of 16-bit elements.
static TensorMap readTensorMap(const json::Object &object,
                               std::span<void *const> buffers,
                               TensorMapRecipe &recipe) {
  recipe.buffer = *object.getInteger("buffer");
  recipe.dtype = KILN_F16;
  recipe.swizzleBytes = *object.getInteger("swizzle");
  llvm::append_range(recipe.box, getIntegers(object, "box"));
  llvm::append_range(recipe.steps, getIntegers(object, "steps"));
  TensorMap map{&recipe, buffers[recipe.buffer]};
  llvm::copy(getIntegers(object, "dims"), map.dims.begin());
  llvm::copy(getIntegers(object, "strides"), map.strides.begin());
  return map;
}

int main(int argc, char **argv) {
  if (argc != 3)
    return 2;
  llvm::ExitOnError orExit("", 2);
  llvm::LLVMContext context;
  llvm::SMDiagnostic diagnostic;
  auto module = llvm::parseIRFile(argv[1], diagnostic, context);
  if (!module)
    return diagnostic.print(argv[0], llvm::errs()), 2;
  std::string code = orExit(recompileForEmulator(*module));
  json::Value value = orExit(json::parse(
      orExit(llvm::errorOrToExpected(llvm::MemoryBuffer::getFile(argv[2])))
          ->getBuffer()));
  const json::Object &launch = *value.getAsObject();

  KernelInfo kernel;
  kernel.name = "test";
  kernel.threads = *launch.getInteger("threads");
  kernel.sharedBytes = *launch.getInteger("shared");
  std::unique_ptr<Device> device;
  std::unique_ptr<Queue> queue;
  check(openDevice("emulator", device));
  check(device->load(code, {&kernel, 1}));
  check(device->createQueue({.threads = 2}, queue));

  std::vector<std::unique_ptr<llvm::WriteThroughMemoryBuffer>> files;
  std::vector<void *> buffers;
  std::vector<int64_t> bytes, sizes = getIntegers(launch, "sizes");
  for (const json::Value &path : *launch.getArray("buffers")) {
    files.push_back(orExit(llvm::errorOrToExpected(
        llvm::WriteThroughMemoryBuffer::getFile(*path.getAsString()))));
    buffers.push_back(files.back()->getBufferStart());
    bytes.push_back(files.back()->getBufferSize());
  }
  std::deque<TensorMapRecipe> recipes;
  std::vector<TensorMap> maps;
  for (const json::Value &map : *launch.getArray("maps"))
    maps.push_back(
        readTensorMap(*map.getAsObject(), buffers, recipes.emplace_back()));

  emulator::Counters counters;
  emulator::countInto(*queue, &counters);
  Launch description;
  description.nodes = {"/layer"};
  check(queue->launch({description, kernel, *launch.getInteger("blocks"),
                       buffers, sizes, 0, nullptr, bytes, maps}));
  json::Object result;
  for (auto [name, count] : emulator::counterFields)
    result[name] = counters.*count;
  llvm::outs() << json::Value(std::move(result)) << "\n";
}

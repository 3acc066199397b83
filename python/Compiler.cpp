// `kiln._compiler`: the compiler for Python. It is a module of its own so that
// only a process that compiles loads LLVM.

#include "Builder.h"
#include "Commands.h"
#include "OpenMP.h"
#include "Request.h"
#include "Tools.h"

#include "kiln/Compiler/Choices.h"
#include "kiln/Compiler/Compiler.h"
#include "kiln/Compiler/Files.h"
#include "kiln/Compiler/PassDriver.h"

#include "llvm/Support/Error.h"
#include "llvm/Support/ErrorHandling.h"
#include "llvm/Support/xxhash.h"

#include <nanobind/stl/pair.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

namespace nb = nanobind;
using namespace kiln;

namespace {

using python::Cancellation;
using python::Request;
using python::toBytes;

/// Each span is an address and a size. `openMP` may be null.
std::pair<uint64_t, uint64_t>
hashMemory(const std::vector<std::pair<uintptr_t, size_t>> &spans,
           python::OpenMP *openMP, int threads) {
  constexpr size_t kPieceBytes = 256 << 10;
  nb::gil_scoped_release release;
  std::vector<llvm::ArrayRef<uint8_t>> pieces;
  for (auto [address, size] : spans)
    for (size_t first = 0; first < size; first += kPieceBytes)
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      pieces.emplace_back(reinterpret_cast<const uint8_t *>(address + first),
                          std::min(size - first, kPieceBytes));

  std::vector<llvm::XXH128_hash_t> hashes(pieces.size());
  std::atomic<size_t> next = 0;
  auto work = [&] {
    for (size_t i = next++; i < pieces.size(); i = next++)
      hashes[i] = llvm::xxh3_128bits(pieces[i]);
  };
  if (openMP)
    python::OpenMP::loop(
        openMP, threads,
        [](void *run, int) { (*static_cast<decltype(work) *>(run))(); }, &work);
  else
    work();
  auto [low, high] =
      llvm::xxh3_128bits({reinterpret_cast<const uint8_t *>(hashes.data()),
                          hashes.size() * sizeof(hashes[0])});
  return {low, high};
}

/// Returns the descriptor of an anonymous file that holds the artifact, any
/// warnings, and the quantiser's report.
nb::tuple compileModel(const nb::dict &given,
                       const Cancellation &cancellation) {
  Request request(given, cancellation);
  std::vector<QuantizedLayer> layers;
  request.options.quantization.report =
      [&](llvm::ArrayRef<QuantizedLayer> found) { layers = found; };
  int fd = Request::run(
      [&] { return compileToMemoryFile(request.source, request.options); });
  nb::list report;
  for (const QuantizedLayer &layer : layers)
    report.append(nb::make_tuple(toBytes(layer.name), layer.scheme,
                                 layer.weights, layer.floatBytes, layer.bytes,
                                 layer.weightError, layer.inputError));
  return nb::make_tuple(fd, request.listWarnings(), report);
}

/// These two reply as a compile does. The source names the kernel.
nb::tuple findChoice(const nb::dict &given, const std::string &signature,
                     const std::string &context,
                     const Cancellation &cancellation) {
  Request request(given, cancellation);
  std::string choice = Request::run([&] {
    return readChoice({request.source.path, signature, context},
                      request.options);
  });
  return nb::make_tuple(nb::none(), request.listWarnings(), toBytes(choice));
}

nb::tuple keepChoice(const nb::dict &given, const std::string &signature,
                     const std::string &context, const std::string &choice,
                     const Cancellation &cancellation) {
  Request request(given, cancellation);
  Request::run([&]() -> llvm::Expected<bool> {
    if (llvm::Error error = writeChoice(
            {request.source.path, signature, context}, choice, request.options))
      return error;
    return true;
  });
  return nb::make_tuple(nb::none(), request.listWarnings(), nb::none());
}

nb::bytes findCacheFolder(const std::string &name) {
  return toBytes(getCacheFolder(name).value_or(""));
}

nb::list listFiles(const nb::bytes &path) {
  nb::list files;
  for (const std::string &file :
       listSourceFiles({std::string(path.c_str(), path.size())}))
    files.append(toBytes(file));
  return files;
}

template <int (*Main)(int, char **)>
int runTool(const std::vector<nb::bytes> &words) {
  std::vector<char *> argv(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i)
    argv[i] = const_cast<char *>(words[i].c_str());
  int status = Main(static_cast<int>(words.size()), argv.data());
  llvm::outs().flush();
  return status;
}

} // namespace

NB_MODULE(_compiler, module) {
  python::defineBuilder(module);
  module.def("hash", hashMemory, nb::arg(), nb::arg().none(), nb::arg());
  module.def("abort_when_out_of_memory",
             llvm::install_out_of_memory_new_handler);
  nb::class_<Cancellation>(module, "Cancellation")
      .def(nb::init<>())
      .def("request", [](Cancellation &self) { self.isRequested = true; });
  module.def("run_kiln", runTool<cli::runCommand>);
  module.def("run_kiln_opt", runTool<runPassDriver>);
  module.def("list_source_files", listFiles);
  module.def("cache_folder", findCacheFolder);
  module.def("compile", compileModel);
  module.def("read_choice", findChoice);
  module.def("write_choice", keepChoice);
  python::defineTools(module);
}

// Links an artifact to the runtime that the compiler carries, and renames the C
// API so that any number of such libraries fit in one program.

#include "kiln/Compiler/Library.h"
#include "kiln/Backends/LLVM/Linker.h"
#include "kiln/Compiler/Errors.h"
#include "kiln/Compiler/Files.h"
#include "kiln/Runtime/CpuFeatures.h"
#include "kiln/Runtime/Format.h"
#include "kiln/Runtime/Support.h"
#include "kiln/Runtime/kiln.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Regex.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <link.h>

// From RuntimeImage.S.
extern "C" const char kilnRuntimeObject[], kilnRuntimeHeaders[];
extern "C" const uint64_t kilnRuntimeObjectBytes;

namespace kiln {

using llvm::formatv;
using llvm::StringRef;

/// The file {0} becomes a section, which Embedded.c finds by these symbols.
constexpr const char *kLinkerScript = R"(SECTIONS {{
  .kiln : ALIGN(4096) {{
    HIDDEN(kilnArtifactStart = .); KEEP("{0}"(.data)) HIDDEN(kilnArtifactEnd = .);
  }
} INSERT AFTER .data;)";

/// Marks a header as Kiln's own.
constexpr StringRef kHeaderStart = "// A model that Kiln compiled.";

constexpr StringRef kLoader = R"(
#ifdef __cplusplus
extern "C"
#endif
/// Loads the model in this library, in place. `device` may be null.
KILN_API kiln_status kiln_load(const char *device, kiln_model **model);
)";

bool isLibraryPrefix(StringRef prefix) {
  return llvm::Regex("^[A-Za-z][A-Za-z0-9_]*$").match(prefix) &&
         !prefix.contains('\n') && !prefix.equals_insensitive("kiln");
}

std::string getDefaultPrefix(StringRef path) {
  StringRef name = llvm::sys::path::filename(path).split('.').first;
  name.consume_front("lib");
  std::string prefix = name.str();
  std::ranges::replace_if(prefix, std::not_fn(llvm::isAlnum), '_');
  return isLibraryPrefix(prefix) ? prefix : "model_" + prefix;
}

std::string getHeaderPath(StringRef path, StringRef prefix) {
  llvm::SmallString<128> header(llvm::sys::path::parent_path(path));
  llvm::sys::path::append(header, prefix + ".h");
  return std::string(header);
}

/// `text` with `prefix` at the start of each word of the API.
static std::string renameApi(StringRef text, StringRef prefix) {
  std::string renamed;
  while (!text.empty()) {
    StringRef word =
        text.take_while([](char c) { return llvm::isAlnum(c) || c == '_'; });
    word = word.empty() ? text.take_front() : word;
    text = text.drop_front(word.size());
    if (word.consume_front("kiln_"))
      renamed += prefix.str() + "_";
    else if (word.consume_front("KILN_"))
      renamed += prefix.upper() + "_";
    renamed += word;
  }
  return renamed;
}

/// A name from the model, which can neither end nor continue a C comment.
static std::string quote(StringRef name) {
  std::string text = "\"";
  for (unsigned char c : name)
    text += llvm::isPrint(c) && !StringRef("\"\\?*").contains(c)
                ? std::string(1, c)
                : formatv("\\{0}{1}{2}", c >> 6, c >> 3 & 7, c & 7).str();
  return text + '"';
}

static void describe(StringRef role, llvm::ArrayRef<kiln_tensor_info> tensors,
                     llvm::raw_ostream &os) {
  for (const kiln_tensor_info &tensor : tensors) {
    llvm::SmallVector<std::string> dims;
    for (size_t axis = 0; axis < tensor.rank; ++axis)
      dims.push_back(tensor.dims[axis] == KILN_DYNAMIC
                         ? quote(tensor.dim_names[axis])
                         : llvm::itostr(tensor.dims[axis]));
    os << formatv("//   {0,-7}{1}: {2}[{3}]\n", role, quote(tensor.name),
                  kiln_dtype_name(tensor.dtype), llvm::join(dims, ", "));
  }
}

static void writeHeader(const kiln_model &model, StringRef prefix,
                        llvm::raw_ostream &os) {
  os << kHeaderStart
     << formatv(" Start with {0}_load, at the end of this file.\n", prefix);
  for (size_t i = 0; i < kiln_model_get_info(&model)->entry_count; ++i) {
    const kiln_entry_info &entry = *kiln_model_get_entry(&model, i);
    os << formatv("//\n// Entry point {0}, {1}:\n", i, quote(entry.name));
    describe("input", {entry.inputs, entry.input_count}, os);
    describe("output", {entry.outputs, entry.output_count}, os);
  }
  os << "\n#pragma once\n\n";
  for (StringRef line : llvm::split(kilnRuntimeHeaders, '\n'))
    if (!line.starts_with("#include \"") && !line.starts_with("#pragma") &&
        !line.contains("NOLINT"))
      os << renameApi(line, prefix) << "\n";
  os << renameApi(kLoader, prefix);
}

/// The API's functions, without their "kiln_".
static llvm::SmallVector<StringRef> listFunctions() {
  llvm::SmallVector<StringRef> names{"load"};
  for (StringRef declaration :
       llvm::drop_begin(llvm::split(kilnRuntimeHeaders, "\nKILN_API ")))
    names.push_back(declaration.split('(').first.rsplit("kiln_").second);
  return names;
}

/// The files that this system's loader would pick, since the versions of their
/// symbols must be recorded. A machine with no compiler has these too.
static llvm::Expected<llvm::SmallVector<std::string>> findSystemLibraries() {
  llvm::SmallVector<std::string> paths;
  for (const char *name : {"libstdc++.so.6", LIBM_SO, LIBGCC_S_SO, LIBC_SO,
                           LIBPTHREAD_SO, LIBDL_SO, LD_SO}) {
    void *library = dlopen(name, RTLD_LAZY);
    link_map *loaded = nullptr;
    if (!library ||
        dlinfo(library, RTLD_DI_LINKMAP, static_cast<void *>(&loaded)))
      return llvm::createStringError(formatv("this system has no {0}", name));
    paths.emplace_back(loaded->l_name);
    dlclose(library);
  }
  return paths;
}

static llvm::Error linkLibrary(int artifactFd, StringRef soname,
                               StringRef prefix, llvm::raw_ostream &os) {
  Linker linker;
  std::string artifact = formatv("/proc/self/fd/{0}", artifactFd);
  llvm::Expected<llvm::SmallVector<std::string>> words = findSystemLibraries();
  if (!words)
    return words.takeError();
  std::string exports;
  for (StringRef name : listFunctions()) {
    words->push_back(formatv("--defsym={0}_{1}=kiln_{1}", prefix, name));
    exports += formatv("{0}_{1}; ", prefix, name);
  }
  words->insert(words->begin(), "--as-needed");
  words->append(
      {"--gc-sections", "--strip-all", "--eh-frame-hdr", "--build-id",
       "--version-script=" +
           linker.addFile("{ global: " + exports + "local: *; };"),
       "--script=" + linker.addFile(formatv(kLinkerScript, artifact).str()),
       linker.addFile({kilnRuntimeObject, kilnRuntimeObjectBytes}),
       "--format=binary", artifact});
  return linker.linkShared(soname, *words, os);
}

static llvm::Error checkMayReplaceHeader(StringRef header) {
  if (!llvm::sys::fs::exists(header) ||
      readStart(header, kHeaderStart.size()) == kHeaderStart)
    return llvm::Error::success();
  return errorIn(header, "the library's header would replace this file, which "
                         "Kiln did not write; move it, or give another --name");
}

llvm::Error compileToLibrary(const ModelSource &given,
                             const CompileOptions &options, StringRef path,
                             StringRef prefix) {
  ModelSource source = given.withSnapshot();
  auto refuse = [&](const llvm::Twine &message) {
    return errorIn(source.path, message);
  };
  if (!isLibraryPrefix(prefix))
    return refuse("'" + prefix + "' cannot start the names in a C library");
  std::string header = getHeaderPath(path, prefix);
  if (llvm::Error error = checkIsNoInput(path, listSourceFiles(source)))
    return error;
  if (llvm::Error error = checkMayReplaceHeader(header))
    return error;
  llvm::Expected<int> fd = compileToMemoryFile(source, options);
  if (!fd)
    return fd.takeError();
  runtime::OwnedFd artifact(*fd);
  kiln_model *loaded = nullptr;
  if (kiln_model_inspect_fd(artifact.fd, &loaded) != KILN_OK)
    return refuse(kiln_last_error());
  std::unique_ptr<kiln_model, decltype(&kiln_model_destroy)> model(
      loaded, kiln_model_destroy);
  const kiln_model_info &info = *kiln_model_get_info(loaded);
  for (size_t i = 0; i < info.variant_count; ++i)
    if (StringRef arch = info.variants[i].arch;
        info.code_kinds[i] == runtime::cpuCodeKind &&
        arch != StringRef(runtime::getHostArch()))
      return refuse("a library for " + arch +
                    " can only be made on such a machine; write a .kiln file");

  if (llvm::Error error = writeFileAtomically(path, [&](llvm::raw_ostream &os) {
        llvm::Error failure = linkLibrary(
            artifact.fd, llvm::sys::path::filename(path), prefix, os);
        return failure ? refuse("cannot link the library: " +
                                llvm::toString(std::move(failure)))
                       : std::move(failure);
      }))
    return error;
  return writeFileAtomically(header, [&](llvm::raw_ostream &os) {
    writeHeader(*model, prefix, os);
    return llvm::Error::success();
  });
}

} // namespace kiln

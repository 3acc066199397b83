// Compiles a model from C++, and lists the kernels that it became.
//
//   compile resnet18.onnx resnet18.kiln

#include <kiln/Compiler/Compiler.h>
#include <kiln/Runtime/kiln.h>

int main(int argc, char **argv) {
  if (argc != 3) {
    llvm::errs() << "usage: compile MODEL.onnx OUT.kiln\n";
    return 2;
  }
  kiln::CompileOptions options;
  options.warn = [](const std::string &text) { llvm::errs() << text << "\n"; };
  if (llvm::Error error = kiln::compileToFile({argv[1]}, options, argv[2])) {
    llvm::errs() << llvm::toString(std::move(error)) << "\n";
    return 1;
  }

  kiln_model *model = nullptr;
  if (kiln_model_inspect_file(argv[2], &model) != KILN_OK) {
    llvm::errs() << kiln_last_error() << "\n";
    return 1;
  }
  const kiln_entry_info &entry = *kiln_model_get_entry(model, 0);
  for (const auto &launch : llvm::ArrayRef(entry.launches, entry.launch_count))
    llvm::outs() << launch.kernel << "\n";
  kiln_model_destroy(model);
  return 0;
}

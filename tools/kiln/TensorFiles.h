// The files that hold tensors: NumPy's .npy and .npz, and ONNX's .pb.

#pragma once

#include "Tensor.h"

#include "llvm/Support/raw_ostream.h"

#include <memory>
#include <vector>

namespace kiln::cli {

/// Reads a .npy file as one unnamed tensor, a .npz file as named ones, or a
/// .pb file, which only its name tells apart, as one that may have a name.
llvm::Expected<std::vector<Tensor>>
parseTensorFile(std::unique_ptr<llvm::MemoryBuffer> file);
llvm::Expected<std::vector<Tensor>> readTensorFile(llvm::StringRef path);

/// A zip file has 16 bits for the length of the name and its ".npy".
constexpr size_t maxNpzName = UINT16_MAX - 4;

void writeNpz(llvm::raw_ostream &os, llvm::ArrayRef<Tensor> tensors);

} // namespace kiln::cli

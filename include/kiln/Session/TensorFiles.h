// The files that hold tensors: NumPy's .npy and .npz, and ONNX's .pb.

#pragma once

#include "kiln/Session/Tensor.h"

#include "llvm/Support/raw_ostream.h"

#include <memory>
#include <vector>

namespace kiln::tools {

/// Reads a .npy file as one unnamed tensor, a .npz file as named ones, or a
/// .pb file, which has no magic number, as one that may have a name.
llvm::Expected<std::vector<Tensor>>
parseTensorFile(std::unique_ptr<llvm::MemoryBuffer> file);
llvm::Expected<std::vector<Tensor>> readTensorFile(llvm::StringRef path);

/// A key is a path in a zip file, so a name that would lead out of the folder
/// that it is unpacked in is escaped: "../x" is "..%2Fx". Reading undoes this.
std::string getNpzKey(llvm::StringRef name);

/// A zip file has 16 bits for the length of the key and its ".npy".
constexpr size_t maxNpzKey = UINT16_MAX - 4;

llvm::Error writeNpz(llvm::raw_ostream &os, llvm::ArrayRef<Tensor> tensors);

} // namespace kiln::tools

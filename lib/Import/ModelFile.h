// A parsed ONNX file whose weights stay where they are: in the file's own
// buffer, or in those of its external files.

#pragma once

#include "kiln/Dialect/Constants.h"
#include "kiln/Import/Onnx.h"

#include "mlir/IR/BuiltinAttributes.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/MemoryBuffer.h"

#include <memory>
#include <string>

namespace kiln::onnx {
using namespace mlir;

namespace proto {
class AttributeProto;
class FunctionProto;
class GraphProto;
class ModelProto;
class NodeProto;
class TensorProto;
} // namespace proto

/// The element type for a `TensorProto.DataType`, which may be narrow.
llvm::Expected<Type> getElementType(int64_t dataType, MLIRContext *context);

/// The same if it is narrow, and otherwise null.
Type getNarrowType(int64_t dataType, MLIRContext *context);

/// A byte for each field of `bits` in `packed`, the lowest field first. Each
/// has the bits in `flipped` inverted, and then `offset` subtracted.
ElementsAttr unpackFields(RankedTensorType type, const ConstantData &packed,
                          int64_t bits, int flipped, int offset);

/// Checks that a static shape, whose negative sizes are errors, fits in memory.
llvm::Error checkShape(ArrayRef<int64_t> shape);

class ModelFile {
public:
  ModelFile(std::unique_ptr<llvm::MemoryBuffer> buffer,
            const ImportOptions &options, MLIRContext *context);
  ~ModelFile();

  llvm::Error parse();
  /// For a file that holds one tensor and no model.
  llvm::Expected<OnnxTensor> parseTensor();
  const proto::ModelProto &getModel() const { return *model; }

  /// The value of one of this model's tensors, in its type's container.
  llvm::Expected<ElementsAttr> read(const proto::TensorProto &tensor);

private:
  using Buffer = std::shared_ptr<const llvm::MemoryBuffer>;
  /// Bytes, and the buffer that keeps them alive.
  struct Bytes {
    StringRef data;
    Buffer owner;
  };

  llvm::Expected<ElementsAttr> read(const proto::TensorProto &tensor,
                                    RankedTensorType type);
  llvm::Expected<ElementsAttr> readFields(const proto::TensorProto &tensor,
                                          RankedTensorType type, Type narrow);
  llvm::Expected<Bytes> findRawData(const proto::TensorProto &tensor);
  llvm::Expected<Bytes> findExternalData(const proto::TensorProto &tensor,
                                         uint64_t expectedLength);
  llvm::Expected<std::string> findExternalFile(StringRef location);

  Buffer buffer;
  ImportOptions options;
  MLIRContext *context;
  std::unique_ptr<proto::ModelProto> model;
};

} // namespace kiln::onnx

// The table of the ONNX operators that Kiln imports. Each family of operators
// has a file, which ends with its part of the table.

#pragma once

#include "Graph.h"

namespace kiln::onnx {

struct Operator {
  /// Starts with the domain, unless that is the standard one.
  llvm::StringLiteral name;
  /// The first opset that has the operator.
  int64_t since;
  void (*import)(Node &, GraphBuilder &);
  /// What Kiln refuses although ONNX allows it, for docs/onnx-ops.md.
  llvm::StringLiteral limits = "";
};

struct Family {
  llvm::StringLiteral title;
  ArrayRef<Operator> operators;
};

Family getElementwiseOperators();
Family getShapeOperators();
Family getIndexingOperators();
Family getReductionOperators();
Family getMatrixOperators();
Family getWindowOperators();
Family getNormalizationOperators();
Family getResamplingOperators();
Family getSignalOperators();
Family getAttentionOperators();
Family getQuantizationOperators();
Family getPackedOperators();
Family getSequentialOperators();
Family getControlFlowOperators();
Family getContainerOperators();
Family getRecurrentOperators();
Family getRandomOperators();
Family getMicrosoftOperators();
Family getDetectionOperators();

inline SmallVector<Family> getFamilies() {
  return {getElementwiseOperators(),   getShapeOperators(),
          getIndexingOperators(),      getReductionOperators(),
          getMatrixOperators(),        getWindowOperators(),
          getNormalizationOperators(), getResamplingOperators(),
          getAttentionOperators(),     getQuantizationOperators(),
          getSequentialOperators(),    getControlFlowOperators(),
          getContainerOperators(),     getRecurrentOperators(),
          getMicrosoftOperators(),     getSignalOperators(),
          getDetectionOperators(),     getRandomOperators(),
          getPackedOperators()};
}

// Decompositions that more than one family uses.

/// Replaces each position along `axis` by the one that `indices` holds there.
Tensor gatherElements(Tensor x, Tensor indices, int64_t axis);
/// Where in the flattened `x` the elements that `gatherElements` takes lie.
Tensor getElementOffsets(Tensor x, Tensor indices, int64_t axis);
/// `x` with the axes that tuples of `indices` address merged into its first,
/// and the position of each tuple's slice along that axis.
std::pair<Tensor, Tensor> locateSlices(Tensor x, Tensor indices, int64_t batch);
/// Convolves by the geometry in the node's attributes, and adds any `bias`.
Tensor convolve(Node &node, Tensor x, Tensor weight, Tensor bias);

/// AveragePool, by the node's attributes.
Tensor poolAverage(Node &node, Tensor x);
/// Gemm, by the node's attributes and its first three inputs.
Tensor multiplyMatrices(Node &node);
/// The 32-bit product of quantised matrices, whose zero points may be null.
Tensor multiplyQuantized(Tensor lhs, Tensor lhsZero, Tensor rhs,
                         Tensor rhsZero);

struct Quantized {
  Tensor data, scale, zeroPoint;
};
/// Any zero point may be null, and both parameters broadcast.
Tensor dequantize(const Quantized &x);
/// The same, with parameters for each run of `size` elements along `axis`.
Tensor dequantizeGroups(const Quantized &x, int64_t axis, int64_t size);
/// Quantises to 8 unsigned bits that span the values in `x`, and zero.
Quantized quantizeDynamically(Tensor x);

} // namespace kiln::onnx

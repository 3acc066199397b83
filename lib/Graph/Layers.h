// The weights of a float model, as the quantiser sees them.

#pragma once

#include "Weights.h"

#include "llvm/ADT/SetVector.h"

namespace kiln {

enum class Role : uint8_t {
  /// `[depth, channels]`, and the same stored the other way round.
  Matrix,
  TransposedMatrix,
  /// The filters of a 1x1 convolution, of a depthwise one and of any other.
  PixelFilters,
  ChannelFilters,
  Filters,
  /// The rows that a gather looks up.
  Table,
  /// A left operand or a batch of matrices, which stays as it is.
  Other,
};

/// A weight, and the ops that use it in one role.
struct Layer {
  ElementsAttr weight;
  Role role;
  SmallVector<Operation *, 1> ops;
  Scheme scheme = Scheme::Float;
  /// Gives a score for each row of a table.
  bool scoresVocabulary = false;

  bool isProduct() const { return role < Role::Table; }
  WeightMatrix getMatrix() const {
    return {getConstantData(weight), role != Role::Matrix};
  }
};

/// In the order of their first use.
SmallVector<Layer, 0> findLayers(ModuleOp module);

/// The inputs of layers that a run can give as results.
SetVector<Value> findActivations(ArrayRef<Layer> layers);

/// Factors to move from a vocabulary's input into its weights, or none. The
/// last norm of a language model makes a few features huge, which magnifies the
/// errors of their weights. Moving half of that costs GPT-2 a seventh as much.
SmallVector<float> findGains(const Layer &layer);

} // namespace kiln

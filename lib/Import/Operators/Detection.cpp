// Imports the operators of object detectors.

#include "kiln/Composite/Detection.h"
#include "Operators.h"

namespace kiln::onnx {

using enum ShapeConstraint::Relation;

/// Each box as its low corner and then its high one.
static Tensor readCorners(Node &node, GraphBuilder &b) {
  Tensor boxes = node.getFloatInput(0);
  b.require(boxes.getRank() == 3, "the boxes must have 3 dimensions");
  b.check(boxes.getDim(2), Equal, 4, "a box has {0} coordinates, not 4");
  Tensor first = boxes.slice(2, 0, 2), second = boxes.slice(2, 2, 2);
  if (node.getFlag("center_point_box"))
    return concat({first - second / 2, first + second / 2}, 2);
  return concat({minimum(first, second), maximum(first, second)}, 2);
}

static void importNonMaxSuppression(Node &node, GraphBuilder &b) {
  auto getOrZero = [&](size_t index, Type type) {
    Tensor given = node.getOptional(index);
    return given ? given.reshape({}) : b.getScalar(type, 0);
  };
  Tensor corners = readCorners(node, b), scores = node.getFloatInput(1);
  Tensor limit = getOrZero(2, b.ops.getI64Type());
  Tensor iou = getOrZero(3, b.ops.getF32Type());
  b.check(b.readSize(isAtMost(0, iou) & isAtMost(iou, 1), "iou_threshold"),
          Equal, 1, "iou_threshold must be between 0 and 1");
  node.setOutput(
      suppressOverlaps(corners, scores, iou, node.getOptional(4), limit));
}

static void importRoiAlign(Node &node, GraphBuilder &b) {
  Tensor x = node.getFloatInput(0);
  Regions regions{node.getFloatInput(1), node.getInput(2),
                  node.getFloat("spatial_scale", 1),
                  node.getInt("output_height", 1),
                  node.getInt("output_width", 1)};
  RoiSampling sampling{
      .ratio = node.getInt("sampling_ratio", 0),
      .isAligned =
          node.getOpset() >= 16 &&
          node.getChoice("coordinate_transformation_mode",
                         {"half_pixel", "output_half_pixel"}) == "half_pixel",
      .takesMax = node.getChoice("mode", {"avg", "max"}) == "max"};
  b.require(sampling.ratio >= 0, "sampling_ratio must not be negative");
  node.setOutput(alignRegions(x, regions, sampling));
}

static void importMaxRoiPool(Node &node, GraphBuilder &b) {
  Tensor x = node.getFloatInput(0), rois = node.getFloatInput(1);
  Ints bins = node.getInts("pooled_shape");
  if (!b.require(bins.size() == 2, "pooled_shape must have 2 entries"))
    return;
  b.check(rois.getDim(1), Equal, 5, "a region has {0} numbers, not 5");
  node.setOutput(
      poolRegions(x, {rois.slice(1, 1, 4), rois.at(1, 0),
                      node.getFloat("spatial_scale", 1), bins[0], bins[1]}));
}

static void importDeformConv(Node &node, GraphBuilder &b) {
  Tensor x = node.getFloatInput(0), weight = node.getFloatInput(1);
  size_t rank = std::max<int64_t>(x.getRank() - 2, 0);
  for (auto [i, size] : llvm::enumerate(node.getInts("kernel_shape")))
    b.check(weight.getDim(i + 2), Equal, size,
            "the weight has size {0} where kernel_shape says {1}");
  Deformation deformation{node.getFloatInput(2), node.getOptional(4),
                          node.getInt("offset_group", 1)};
  Ints strides = node.getInts("strides", Ints(rank, 1));
  Ints dilations = node.getInts("dilations", Ints(rank, 1));
  Ints pads = node.getInts("pads", Ints(2 * rank));
  Tensor y = convolveDeformed(x, weight, deformation, strides, dilations, pads,
                              node.getInt("group", 1));
  if (Tensor bias = node.getOptional(3))
    y = y + bias.reshape(y.getDim(1)).alignTo(1, y.getRank());
  node.setOutput(y);
}

Family getDetectionOperators() {
  static constexpr Operator operators[] = {
      {"DeformConv", 19, importDeformConv},
      {"MaxRoiPool", 7, importMaxRoiPool},
      {"NonMaxSuppression", 10, importNonMaxSuppression},
      {"RoiAlign", 10, importRoiAlign},
  };
  return {"Detection", operators};
}

} // namespace kiln::onnx

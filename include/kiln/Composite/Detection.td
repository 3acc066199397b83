// The operators of object detectors.

include "kiln/Composite/Base.td"

def Composite_NmsOp : Composite_Op<"nms", [AttrSizedOperandSegments]> {
  let summary = "Non-maximum suppression";
  let description = [{
    `boxes` is `[images, count, 4]`, each a low corner and then a high one, and
    `scores` is `[images, classes, count]`. In each class of each image, boxes
    are taken by falling score, and equal ones in their order. A box is dropped
    if its intersection over union with one that was kept exceeds
    `iou_threshold`, if its score does not exceed `score_threshold`, or if
    `limit` are kept already. Those three are scalars. The result has a row of
    image, class and box for each that is kept.

    ```mlir
    %kept = composite.nms %boxes, %scores, %iou above %least limit %most
        : (tensor<1x?x4xf32>, tensor<1x80x?xf32>, tensor<f32>, tensor<f32>, tensor<i64>) -> tensor<?x3xi64>
    ```
  }];
  let arguments = (ins
    Kiln_FloatTensor:$boxes, Kiln_FloatTensor:$scores,
    Kiln_FloatTensor:$iou_threshold, Optional<Kiln_FloatTensor>:$score_threshold,
    Optional<Kiln_IndexTensor>:$limit);
  let assemblyFormat = [{
    $boxes `,` $scores `,` $iou_threshold (`above` $score_threshold^)?
    (`limit` $limit^)?
  }] # signature;
  let decomposition = [{
    return {suppressOverlaps({b, getBoxes()}, {b, getScores()},
                             {b, getIouThreshold()}, {b, getScoreThreshold()},
                             {b, getLimit()})};
  }];
}

def Composite_LabelledNmsOp : Composite_Op<"labelled_nms"> {
  let summary = "Non-maximum suppression among boxes with the same label";
  let description = [{
    As `composite.nms`, for `[count, 4]` boxes that each have one score and one
    label. The result lists the boxes that are kept, by falling score.
  }];
  let arguments = (ins
    Kiln_FloatTensor:$boxes, Kiln_FloatTensor:$scores, Kiln_Tensor:$labels,
    Kiln_FloatTensor:$iou_threshold);
  let decomposition = [{
    return {suppressByLabel({b, getBoxes()}, {b, getScores()}, {b, getLabels()},
                            {b, getIouThreshold()})};
  }];
}

// An op that cuts rectangles of images into `rows` by `columns` bins.
class Composite_RegionsOp<string mnemonic> : Composite_Op<mnemonic> {
  dag regionList = (ins
    Kiln_FloatTensor:$input, Kiln_FloatTensor:$corners, Kiln_IndexTensor:$images,
    F64Attr:$scale, I64Attr:$rows, I64Attr:$columns);
  code readRegions = [{
    Regions regions{{b, getCorners()}, {b, getImages()},
                    getScale().convertToDouble(), getRowsAttr().getInt(),
                    getColumnsAttr().getInt()};
  }];
}

def Composite_RoiAlignOp : Composite_RegionsOp<"roi_align"> {
  let summary = "The mean of bilinear samples in each bin of each region";
  let description = [{
    `input` is `[N, C, H, W]`. `corners` is `[R, 4]`, as x1, y1, x2 and y2, which
    `scale` turns into pixels, and `images` says which image each region lies in.
    The result is `[R, C, rows, columns]`. A bin has `samples` squared samples,
    or if that is not positive about one for each pixel. With `aligned`, a
    pixel's centre lies at a half.

    ```mlir
    %y = composite.roi_align %x, %corners, %images {scale = 0.25, rows = 7, columns = 7, samples = 2, aligned}
        : (tensor<1x256x?x?xf32>, tensor<?x4xf32>, tensor<?xi64>) -> tensor<?x256x7x7xf32>
    ```
  }];
  let arguments = !con(regionList, (ins I64Attr:$samples, UnitAttr:$aligned));
  let decomposition = readRegions # [{
    return {alignRegions({b, getInput()}, regions,
                         {getSamplesAttr().getInt(), getAligned()})};
  }];
}

def Composite_RoiPoolOp : Composite_RegionsOp<"roi_pool"> {
  let summary = "The greatest pixel in each bin of each region";
  let description = [{
    The operands are those of `composite.roi_align`. Corners are rounded to whole
    pixels, and a bin outside the image gives 0.
  }];
  let arguments = regionList;
  let decomposition = readRegions # "return {poolRegions({b, getInput()}, regions)};";
}

def Composite_DeformConvOp : Composite_Op<"deform_conv"> {
  let summary = "Convolution whose windows read at shifted positions";
  let description = [{
    As `kiln.conv`, but each element of each window is moved by `offsets`,
    interpolated linearly among zeros, and multiplied by any `mask`. `mask` is
    `[N, offset_groups * window, positions...]`, and `offsets` has a channel for
    each of those and each spatial axis.

    ```mlir
    %y = composite.deform_conv %x, %w, %offsets {strides = array<i64: 1, 1>, dilations = array<i64: 1, 1>,
                                                 pads = array<i64: 1, 1, 1, 1>, groups = 1, offset_groups = 1}
        : (tensor<1x8x20x20xf32>, tensor<16x8x3x3xf32>, tensor<1x18x20x20xf32>) -> tensor<1x16x20x20xf32>
    ```
  }];
  let arguments = (ins
    Kiln_FloatTensor:$input, Kiln_FloatTensor:$weight, Kiln_FloatTensor:$offsets,
    Optional<Kiln_FloatTensor>:$mask, DenseI64ArrayAttr:$strides,
    DenseI64ArrayAttr:$dilations, DenseI64ArrayAttr:$pads, I64Attr:$groups,
    I64Attr:$offset_groups);
  let decomposition = [{
    Deformation deformation{{b, getOffsets()}, {b, getMask()},
                            getOffsetGroupsAttr().getInt()};
    return {convolveDeformed({b, getInput()}, {b, getWeight()}, deformation,
                             getStrides(), getDilations(), getPads(),
                             getGroups())};
  }];
}

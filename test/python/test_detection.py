"""Non-maximum suppression, region pooling and deformable convolution, against ONNX Runtime."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_support import Fed, floats, run_reference, single_node

import kiln

BUILDS = {"O2": {}, "O0": {"opt_level": 0}, "gpu": {"target": "sm_80", "device": "emulator"}}
on_every_build = pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)


def compile_node(op, operands, build, **attributes):
    """The model, which takes any sizes, and what Kiln makes of it."""
    model, _ = single_node(op, operands, dynamic=True, **attributes)
    for value in model.graph.input:
        if len(dims := value.type.tensor_type.shape.dim) == 1:
            dims[0].Clear()
    return model, kiln.compile(model, threads=1, **build)


def to_feed(operands):
    return {f"x{i}": np.asarray(x) for i, x in enumerate(operands) if x is not None}


def assert_match(model, compiled, *operands):
    feed = to_feed(operands)
    (expected,), (actual,) = run_reference(model, feed), compiled.run(feed).values()
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def scene(images, classes, count, field=60):
    """Whole coordinates and few scores, so that ties abound. Some boxes are flipped or flat."""
    rng = np.random.default_rng([images, classes, count])
    corner = rng.integers(0, field, (images, count, 2))
    boxes = np.concatenate([corner, corner + rng.integers(-3, 14, corner.shape)], axis=2)
    scores = rng.integers(-8, 56, (images, classes, count)) / 64
    return boxes.astype(np.float32), scores.astype(np.float32)


def limits(most, iou, least=None):
    return np.int64(most), np.float32(iou), None if least is None else np.float32(least)


@on_every_build
def test_suppression(build):
    operands = [Fed(x) for x in (*scene(1, 1, 1), *limits(1, 0.5, 0))]
    both = compile_node("NonMaxSuppression", operands, build)
    for shape, given in [
        ((1, 1, 1), (5, 0.5, -1)),
        ((2, 3, 40), (7, 0.25, 0.5)),
        ((1, 2, 256), (2**63 - 1, 0.5, -1)),
        ((2, 2, 600), (1000, 1 / 3, 0.125)),
        ((1, 3, 700), (20, 0.5, 0)),
        ((3, 50, 9), (2, 0.1, 0.6)),
        ((1, 2, 300), (300, 1, -np.inf)),
        # So few boxes stay that the best few hundred do not reach the limit.
        ((1, 2, 1500, 12), (25, 0, -1)),
        ((1, 2, 30), (0, 0.5, 0)),
        ((1, 2, 30), (-4, 0.5, 0)),
        ((1, 2, 30), (4, 0.5, 2)),
        ((1, 2, 0), (4, 0.5, 0)),
        ((1, 0, 5), (4, 0.5, 0)),
        ((0, 2, 5), (4, 0.5, 0)),
    ]:
        assert_match(*both, *scene(*shape), *limits(*given))


def test_suppression_without_limits():
    operands = [*map(Fed, scene(1, 1, 1)), *limits(2**63 - 1, 0.5)]
    both = compile_node("NonMaxSuppression", operands, {})
    assert_match(*both, *scene(1, 1, 20_000, field=300))
    assert_match(*both, *scene(2, 40, 300))
    # Each box overlaps only its neighbours, so each depends on the fate of all before it.
    chain = np.float32([[[0, i, 1, i + 4] for i in range(700)]])
    assert_match(*both, chain, np.zeros((1, 1, 700), np.float32))
    boxes, scores = scene(1, 1, 60, field=8)
    boxes[0, ::7, 1], boxes[0, 3::7, 2], scores[0, 0, ::5] = np.nan, np.inf, -np.inf
    assert_match(*both, boxes, scores)


@pytest.mark.parametrize("given", [(), limits(9, 0.3)[:1], limits(9, 0.3, 0.2)], ids=len)
def test_suppression_of_centred_boxes_with_fixed_sizes(given):
    boxes, scores = floats(2, 50, 4) + np.float32([0, 0, 1, 1]), floats(2, 3, 50)
    model, _ = single_node(
        "NonMaxSuppression", [Fed(boxes), Fed(scores), *given], center_point_box=1
    )
    assert_match(model, kiln.compile(model), boxes, scores)


@pytest.mark.parametrize("build", ["O0", "gpu"])
def test_suppression_by_label(build, tmp_path):
    """PyTorch's `batched_nms` has its own tests for optimised code."""
    (tmp_path / "labels.mlir").write_text("""
        !boxes = tensor<?x4xf32>
        func.func @main(%b: !boxes, %s: tensor<?xf32>, %l: tensor<?xi64>) -> tensor<?xi64> {
          %iou = kiln.constant dense<0.25> : tensor<f32>
          %kept = composite.labelled_nms %b, %s, %l, %iou
              : (!boxes, tensor<?xf32>, tensor<?xi64>, tensor<f32>) -> tensor<?xi64>
          return %kept : tensor<?xi64>
        }""")
    boxes, scores = scene(1, 1, 400, field=20)
    boxes[..., 2:] = np.maximum(boxes[..., 2:], boxes[..., :2])
    labels = np.arange(400) % 3
    by_class = np.where(labels == np.arange(3)[:, None], scores, np.float32(-2))
    operands = [Fed(boxes), Fed(by_class), *limits(400, 0.25, -1)]
    kept = run_reference(*single_node("NonMaxSuppression", operands))[0][:, 2]
    actual = kiln.compile(tmp_path / "labels.mlir", **BUILDS[build])(boxes[0], scores[0, 0], labels)
    assert actual.tolist() == sorted(kept, key=lambda i: (-scores[0, 0, i], i))


def regions(count, images, extent):
    """Some lie outside the image, some are flipped, and one has no area."""
    rng = np.random.default_rng([count, images])
    corner = rng.uniform(-0.3, 1.1, (count, 2))
    corners = np.concatenate([corner, corner + rng.uniform(-0.1, 0.9, (count, 2))], axis=1)
    corners[:1, 2:] = corners[:1, :2]
    return (corners * extent).astype(np.float32), rng.integers(0, images, count)


ALIGNMENTS = [
    {"sampling_ratio": 2, "coordinate_transformation_mode": "output_half_pixel"},
    {"sampling_ratio": 0},
    {"sampling_ratio": 0, "mode": "max"},
]


@pytest.mark.parametrize(
    ("attributes", "build"),
    [
        *((attributes, build) for attributes in ALIGNMENTS[:2] for build in BUILDS.values()),
        (ALIGNMENTS[2], {}),
        ({"sampling_ratio": 3, "mode": "max"}, {}),
        ({"opset": 11}, {}),
    ],
    ids=str,
)
def test_roi_align(attributes, build):
    operands = [Fed(x) for x in (floats(1, 1, 2, 2), *regions(1, 1, 1))]
    geometry = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5}
    both = compile_node("RoiAlign", operands, build, **geometry, **attributes)
    for shape, count in [((2, 11, 17, 13), 70), ((1, 1, 1, 1), 3), ((3, 8, 5, 9), 0)]:
        assert_match(*both, floats(*shape), *regions(count, shape[0], 2 * shape[2]))


def test_a_region_reads_only_its_own_pixels():
    x = floats(1, 2, 12, 12)
    x[0, :, 0, 0] = x[0, :, -1, -1] = x[0, :, 5, 5] = np.nan
    operands = [x, np.float32([[2, 2, 3, 3], [6, 1, 11, 10]]), np.int64([0, 0])]
    model, compiled = compile_node("RoiAlign", list(map(Fed, operands)), {})
    assert np.isfinite(compiled(*operands)[0]).all()
    assert_match(model, compiled, *operands)


@on_every_build
def test_max_roi_pool(build):
    operands = [Fed(floats(1, 1, 2, 2)), Fed(floats(1, 5))]
    both = compile_node("MaxRoiPool", operands, build, pooled_shape=[3, 2], spatial_scale=0.5)
    for shape, count in [((2, 11, 17, 13), 70), ((1, 1, 1, 1), 3)]:
        corners, images = regions(count, shape[0], 2 * shape[2])
        rois = np.column_stack([images, corners.round()]).astype(np.float32)
        assert_match(*both, floats(*shape), rois)


@pytest.mark.parametrize(
    ("attributes", "positions", "has_mask", "build"),
    [
        *(({"pads": [1, 0, 1, 1]}, (7, 6), True, build) for build in BUILDS.values()),
        ({"group": 2, "offset_group": 3, "strides": [2, 1]}, (3, 5), True, {}),
        ({"group": 6, "offset_group": 2, "dilations": [1, 3]}, (5, 3), False, {}),
    ],
    ids=str,
)
def test_deform_conv(attributes, positions, has_mask, build):
    taps = 6 * attributes.get("offset_group", 1)
    weight = floats(12, 6 // attributes.get("group", 1), 3, 2)
    x, offsets = floats(2, 6, 7, 6), floats(2, 2 * taps, *positions) * 3
    offsets[0] = offsets[0].round()
    mask = floats(2, taps, *positions) if has_mask else None
    operands = [Fed(x), weight, Fed(offsets), floats(12), Fed(mask) if has_mask else None]
    both = compile_node("DeformConv", operands, build, opset=19, **attributes)
    assert_match(*both, x, None, offsets, None, mask)
    empty = both[1].run(to_feed([x[:0], None, offsets[:0], None, mask[:0] if has_mask else None]))
    assert empty["y0"].shape == (0, 12, *positions)


@pytest.mark.parametrize("rank", [1, 3])
def test_deform_conv_in_other_ranks(rank):
    """Moving every window by half a pixel along one axis averages two plain convolutions."""
    x, weight = floats(1, 2, *[5] * rank), floats(3, 2, *[2] * rank)
    offsets = np.zeros((1, 2**rank, rank, *[4] * rank), np.float32)
    offsets[:, :, -1] = 0.5
    operands = [Fed(x), weight, Fed(offsets.reshape(1, -1, *[4] * rank))]
    model, feed = single_node("DeformConv", operands, opset=19)
    plain, plain_feed = single_node("Conv", [Fed(x), weight], pads=[0] * (2 * rank - 1) + [1])
    (wide,) = ReferenceEvaluator(plain).run(None, plain_feed)
    expected = (wide[..., :-1] + wide[..., 1:]) / 2
    np.testing.assert_allclose(kiln.compile(model).run(feed)["y0"], expected, atol=1e-5)


def test_bad_inputs_are_named():
    boxes, scores = scene(1, 2, 5)
    operands = [Fed(x) for x in (boxes, scores, *limits(3, 0.5)[:2])]
    _, suppress = compile_node("NonMaxSuppression", operands, {})
    image, (corners, images) = floats(2, 1, 4, 4), regions(3, 2, 4)
    _, align = compile_node("RoiAlign", [Fed(image), Fed(corners), Fed(images)], {})
    for model, given, message in [
        (suppress, [boxes, scores, *limits(3, 1.5)], "iou_threshold must be between 0 and 1"),
        (suppress, [boxes[:, :4], scores, *limits(3, 0.5)], "of the boxes is 4, but must be 5"),
        (suppress, [boxes[..., :3], scores, *limits(3, 0.5)], "a box has 3 coordinates"),
        (align, [image, corners, images * 0 + 2], "batch index 2 is out of range"),
        (align, [image, corners, images * 0 - 1], "batch index -1 is negative"),
        (align, [image, corners, images[:2]], "of the batch indices is 2, but must be 3"),
        (align, [image, np.float32([[0, 0, 1e6, 1e6]]), images[:1]], "a region is too large"),
        (align, [image, np.float32([[0, 0, 1, np.inf]]), images[:1]], "a region is too large"),
    ]:
        with pytest.raises(kiln.Error, match=message):
            model.run(to_feed(given))

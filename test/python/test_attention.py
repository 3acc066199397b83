"""Fused attention, against NumPy."""

import itertools

import numpy as np
import pytest
from kernels import Program, runnable_targets

TARGETS = runnable_targets()
SMALL = range(1, 9)


def attention(p, q, k, v, mask=None, *, causal=False, zero_rows="none", dynamic=()):
    repeats = q.data.shape[1] // k.data.shape[1]
    keys, values = (np.repeat(x.data, repeats, 1).astype(np.float64) for x in (k, v))
    with np.errstate(invalid="ignore"):
        scores = q.data @ keys.swapaxes(2, 3) * 0.25
        if mask is not None:
            is_bool = mask.data.dtype == bool
            scores = np.where(mask.data, scores, -np.inf) if is_bool else scores + mask.data
        if causal:
            scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
        greatest = scores.max(3, keepdims=True)
        weights = np.exp(scores - greatest)
        weights /= weights.sum(3, keepdims=True)
    zeroed = {"none": False, "masked": greatest == -np.inf, "nan": np.isnan(weights)}[zero_rows]
    result = (np.where(zeroed, 0, weights) @ values).astype(q.data.dtype)
    text = "attention {0}, {1}, {2}" + (" mask {3}" if mask else "") + " scale 0.25"
    text += " causal" * causal + f" zero_rows {zero_rows}"
    return p.op(text, [q, k, v] + ([mask] if mask else []), result, dynamic)


def operands(p, queries, keys, depth, features, heads=(4, 2), dynamic=(), dtype=np.float32):
    shapes = [(heads[0], queries, depth), (heads[1], keys, depth), (heads[1], keys, features)]
    return [p.input(p.random(2, *shape, dtype=dtype), dynamic) for shape in shapes]


def dynamic_attention(queries, keys, depth, features):
    p, axes = Program(seed=queries + keys), {0, 2, 3}
    qkv = operands(p, queries, keys, depth, features, dynamic=axes)
    label = f"{queries} {keys} {depth} {features}"
    visible = p.input(p.rng.random((queries, keys)) < 0.7, {0, 1})
    bias = p.input(p.random(2, 1, 1, keys), {0, 3})
    p.output(attention(p, *qkv, visible, dynamic=axes), label)
    p.output(attention(p, *qkv, bias, causal=True, dynamic=axes), label)
    return p


@pytest.mark.parametrize("target", TARGETS)
def test_one_build_serves_every_size(tmp_path, target):
    model = dynamic_attention(2, 2, 2, 2).compile(tmp_path, target=target)
    random = np.random.default_rng(0).integers(1, [300, 400, 80, 80], (12, 4))
    for sizes in [*itertools.product(SMALL, repeat=4), *random]:
        dynamic_attention(*sizes).check(model)


@pytest.mark.parametrize(("target", "level"), [*((t, 2) for t in TARGETS[-2:]), ("native", 0)])
def test_static_sizes(tmp_path, target, level):
    p = Program(seed=3)
    small = [[(i * step + step) % 8 + 1 for step in (1, 3, 5, 7)] for i in range(8)]
    for index, sizes in enumerate([*small, *p.rng.integers(1, 150, (6, 4)), (192, 192, 64, 64)]):
        qkv = operands(p, *sizes, heads=[(3, 3), (4, 1), (6, 2)][index % 3])
        mask = p.input(p.random(*sizes[:2])) if index % 4 < 2 else None
        p.output(attention(p, *qkv, mask, causal=index % 2 == 0), f"{sizes}")
    p.run(tmp_path, target=target, opt_level=level)


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("zero_rows", ["none", "masked", "nan"])
def test_hidden_rows_and_nan(tmp_path, zero_rows, level):
    p = Program()
    q, k, v = operands(p, 21, 300, 8, 8)
    q.data[0, 1, 4, 2] = np.nan
    bias = np.zeros((21, 300), np.float32)
    bias[0], bias[1, :280], bias[2, 5:], bias[3, 7] = -np.inf, -np.inf, -np.inf, np.inf
    p.output(attention(p, q, k, v, p.input(bias), zero_rows=zero_rows), "y")
    p.run(tmp_path, opt_level=level)


def hiding(length, keys):
    """Masks that hide whole blocks: padding on either side, a sliding window, and all keys."""
    key, query = np.arange(keys), np.arange(length)[:, None]
    right = key < np.reshape([keys // 3, keys], (2, 1, 1, 1))
    left = key >= np.reshape([keys - 1, keys // 2], (2, 1, 1, 1))
    none = key < np.reshape([0, 1], (2, 1, 1, 1))
    return [
        right,
        left,
        none,
        (abs(key - query) < 20) & (query != 70) | ~np.ones((2, 1, 1, 1), bool),
    ]


@pytest.mark.parametrize("dynamic", [(), {2}])
@pytest.mark.parametrize("hidden", [False, -np.inf, np.finfo(np.float32).min, -9.0])
def test_masks_that_hide_whole_blocks(tmp_path, hidden, dynamic):
    p = Program()
    qkv = operands(p, 130, 430, 8, 8, dynamic=dynamic)
    for index, visible in enumerate(hiding(130, 430)):
        data = visible if hidden is False else np.float32(np.where(visible, 0, hidden))
        axes = {axis for axis in (2, 3) if dynamic and data.shape[axis] > 1}
        mask = p.input(data, axes)
        for causal in (False, True):
            y = attention(p, *qkv, mask, causal=causal, zero_rows="masked", dynamic=dynamic)
            p.output(y, f"mask {index}, causal {causal}")
    p.run(tmp_path, threads=2)


@pytest.mark.parametrize("level", [0, 2])
def test_a_hidden_nan_or_infinity_acts_as_if_nothing_were_skipped(tmp_path, level):
    p = Program()
    q, k, v = operands(p, 20, 400, 8, 9)
    v.data[0, 0, 0, 1], v.data[0, 0, 300, 8], k.data[1, 1, 399, 2] = np.inf, np.nan, np.nan
    visible = (abs(np.arange(400) - 150) < 50)[None]
    with np.errstate(invalid="ignore"):
        for mask in (visible, np.float32(np.where(visible, 0, -np.inf))):
            p.output(attention(p, q, k, v, p.input(mask)), f"{mask.dtype}")
        p.output(attention(p, q, k, v, causal=True), "causal")
    p.run(tmp_path, opt_level=level)


def test_heads_are_read_and_written_in_place(tmp_path):
    p = Program()

    def swap(x):
        return p.op("transpose {0} [0, 2, 1, 3]", [x], x.data.swapaxes(1, 2))

    qkv = [swap(p.input(p.random(2, 37, 3, 20))) for _ in range(3)]
    p.output(swap(attention(p, *qkv)), "y")
    assert len(p.run(tmp_path).kernels) == 1


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-3), (np.float64, 1e-13)])
def test_element_types(tmp_path, dtype, tolerance):
    p = Program()
    mask = p.input(p.random(19, 45, dtype=dtype))
    p.output(attention(p, *operands(p, 19, 45, 12, 10, dtype=dtype), mask), "y")
    p.run(tmp_path, tolerance)


def test_fewer_queries_than_a_tile_over_several_blocks_of_keys(tmp_path):
    dynamic_attention(2, 3000, 16, 16).run(tmp_path)


@pytest.mark.parametrize("target", TARGETS)
def test_scores_that_only_their_scale_keeps_finite(tmp_path, target):
    p = Program()
    q = p.input(np.full((1, 1, 3, 2), 2e38, np.float32))
    k = p.input(np.linspace(0, 2, 10, dtype=np.float32).reshape(1, 1, 5, 2))
    v = p.input(p.random(1, 1, 5, 4))
    p.output(attention(p, q, k, v), "large queries")
    p.check(p.compile(tmp_path, target=target))
    p.check(p.compile(tmp_path, target="sm_90a", device="emulator"))

"""Random numbers: the generator's bits, the distributions, and which draws repeat."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from mlir_support import TYPES, compile_text
from onnx_support import parse
from stand_in import use_stand_in
from toys import kiln_cli

import kiln

BUILDS = {
    "one thread": {"threads": 1},
    "three threads": {"threads": 3},
    "plain": {"opt_level": 0},
    "gpu": {"target": "sm_80", "device": "emulator"},
}
on_each_build = pytest.mark.parametrize("options", BUILDS.values(), ids=BUILDS)
on_cpu_and_gpu = pytest.mark.parametrize("options", [{}, BUILDS["gpu"]], ids=["cpu", "gpu"])

NOISE = """
    noise (float[n] x) => (float[n] a, float[n] b, float[n] fixed) {
        a = RandomUniformLike(x)
        b = RandomUniformLike(x)
        fixed = RandomUniformLike<seed = 2.5>(x)
    }"""
X = np.zeros(100, np.float32)


def threefry(key, counters):
    """Threefry-2x32-20, with the first word of each pair in the low half."""
    counters = np.asarray(counters, np.uint64)
    keys = np.array([key & 0xFFFFFFFF, key >> 32, 0x1BD11BDA], np.uint32)
    keys[2] ^= keys[0] ^ keys[1]
    a, b = counters.astype(np.uint32) + keys[0], (counters >> 32).astype(np.uint32) + keys[1]
    for turn in range(1, 6):
        for bits in (13, 15, 26, 6) if turn % 2 else (17, 29, 16, 24):
            a = a + b
            b = (b << bits | b >> 32 - bits) ^ a
        a, b = a + keys[turn % 3], b + keys[(turn + 1) % 3] + turn
    return b.astype(np.uint64) << 32 | a


def assert_follows(samples, cdf):
    """Kolmogorov and Smirnov's test, which a right distribution fails once in 10,000 seeds."""
    ordered = np.sort(samples.astype(np.float64).ravel())
    ranks = (np.arange(len(ordered)) + 0.5) / len(ordered)
    assert np.abs(cdf(ordered) - ranks).max() < 2.23 / math.sqrt(len(ordered))


def assert_has_shares(draws, shares):
    counts, shares = np.bincount(draws.ravel(), minlength=len(shares)), np.asarray(shares)
    deviations = np.sqrt(draws.size * shares * (1 - shares))
    assert np.all(np.abs(counts - draws.size * shares) <= 4.5 * deviations)


def normal_cdf(x):
    return (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def assert_all_differ(draws):
    assert len({np.asarray(draw).tobytes() for draw in draws}) == len(draws)


def test_the_reference_gives_the_published_answers():
    # From the known-answer tests of Random123.
    assert threefry(0, [0]) == 0x99BA4EFE_6B200159
    assert threefry(2**64 - 1, [2**64 - 1]) == 0xBB002BE7_1CB996FC
    assert threefry(0x03707344_13198A2E, [0x85A308D3_243F6A88]) == 0x483DF7A0_C4923A9C


@on_each_build
def test_the_bits_are_threefry_of_the_seed_the_run_the_node_and_the_position(options):
    text = """
    func.func @main(%x: tensor<?xf32>) -> tensor<?x3xui64> {
      %c0 = arith.constant 0 : index
      %n = tensor.dim %x, %c0 : tensor<?xf32>
      %key = composite.random_key : () -> tensor<ui64>
      %bits = composite.random_bits %key, %n : (tensor<ui64>, index) -> tensor<?x3xui64>
      return %bits : tensor<?x3xui64>
    }"""
    seed = 0xFEDCBA98_76543210
    model = compile_text(text, seed=seed, **options)
    for run, rows in enumerate([1, 0, 7, 20_001]):
        key = int(threefry(int(threefry(seed, [run])[0]), [1])[0])
        expected = threefry(key, np.arange(rows * 3)).reshape(rows, 3)
        np.testing.assert_array_equal(model(np.zeros(rows, np.float32)), expected, strict=True)


@on_cpu_and_gpu
def test_distributions(options):
    model = parse("""
    draws (double[n] x, float[n] p) => (u, v, z, w, coin) {
        u = RandomUniform<shape = [200, 100], low = -3.0, high = 5.0>()
        v = RandomUniformLike(x)
        z = RandomNormal<shape = [20000], mean = 1.0, scale = 0.5>()
        w = RandomNormalLike(x)
        coin = Bernoulli<dtype = 7>(p)
    }""")
    p = np.tile(np.float32([0, 0.3, 1, 0.999]), 5000)
    u, v, z, w, coin = kiln.compile(model, **options)(np.zeros(20_000), p)
    assert [x.dtype.name for x in (u, v, z, w)] == ["float32", "float64"] * 2
    assert u.shape == (200, 100)
    assert_follows(u, lambda x: (x + 3) / 8)
    assert_follows(v, lambda x: x)
    assert_follows(z, lambda x: normal_cdf((x - 1) / 0.5))
    assert_follows(w, normal_cdf)
    for column in range(4):
        assert_has_shares(coin[column::4], [1 - float(p[column]), float(p[column])])
    correlations = np.corrcoef([u.ravel(), v, z, w, np.roll(z, 1), z**2 - 2 * z])
    assert np.abs(correlations - np.eye(6)).max() < 0.05


@pytest.mark.parametrize(("type", "code"), [("f16", 10), ("bf16", 16)])
def test_rounding_to_16_bits_never_reaches_the_upper_bound(type, code):
    model = parse(f"""
    draws () => (u, v, z) {{
        u = RandomUniform<shape = [50000], dtype = {code}>()
        v = RandomUniform<shape = [50000], dtype = {code}, low = 1.0, high = 2.0>()
        z = RandomNormal<shape = [1000], dtype = {code}>()
    }}""")
    u, v, z = kiln.compile(model)()
    assert u.dtype == v.dtype == z.dtype == TYPES[type]
    u, v = u.astype(np.float32), v.astype(np.float32)
    assert (u.min(), v.min()) == (0, 1)
    assert 0.99 < u.max() < 1 < 1.99 < v.max() < 2
    assert_follows(z, normal_cdf)


def test_the_tails_of_a_normal_distribution():
    model = kiln.compile(parse("g () => (z) { z = RandomNormal<shape = [4000000]>() }"))
    edges = np.arange(-4, 4.5, 0.5)
    assert_has_shares(np.digitize(model(), edges), np.diff([0, *normal_cdf(edges), 1]))


@on_cpu_and_gpu
@pytest.mark.parametrize("count", [2, 50])
def test_multinomial(options, count):
    text = f"g (float[b, c] x) => (y) {{ y = Multinomial<sample_size = {count}>(x) }}"
    model = kiln.compile(parse(text), **options)
    shares = np.array([0, 0.1, 0.2, 0, 0.65, 0.05, 0])
    with np.errstate(divide="ignore"):
        logits = np.log([shares, shares[::-1]], dtype=np.float32) + 500
    y = model(np.tile(logits, (2000 // count, 1)))
    assert (y.dtype, y.shape) == (np.int32, (4000 // count, count))
    assert_has_shares(y[0::2], shares)
    assert_has_shares(y[1::2], shares[::-1])
    assert not model(np.ones((3, 1), np.float32)).any()
    assert model(np.ones((0, 4), np.float32)).shape == (0, count)
    with pytest.raises(kiln.Error, match="1 of the distributions have a probability that is"):
        model(np.float32([[0, 1], [0, np.nan]]))


@on_cpu_and_gpu
def test_dropout_follows_its_inputs(options):
    text = "g (float[n] x, float r, bool t) => (y, mask) { y, mask = Dropout(x, r, t) }"
    model, x = kiln.compile(parse(text), **options), np.arange(1, 5001, dtype=np.float32)
    y, mask = model(x, 0.75, True)
    np.testing.assert_array_equal(y, x * mask * 4)
    assert_has_shares(mask.astype(int), [0.75, 0.25])
    for ratio, is_training in [(0.75, False), (0, True)]:
        y, mask = model(x, ratio, is_training)
        np.testing.assert_array_equal(y, x)
        assert mask.all()
    with pytest.raises(kiln.Error, match="the ratio must be at least 0 and less than 1"):
        model(x, 1, True)


@on_each_build
def test_each_iteration_of_nested_loops_draws_afresh(options):
    model = parse("""
    g (int64 n) => (y) {
        y = Loop(n, "") <body = outer (int64 i, bool c) => (bool d, row) {
            d = Identity(c)
            row = Loop(n, "") <body = inner (int64 j, bool e) => (bool f, u) {
                f = Identity(e)
                u = RandomUniform<shape = [4]>()
            }>
        }>
    }""")
    compiled = kiln.compile(model, **options)
    assert_all_differ(np.concatenate([compiled(3), compiled(3)]).reshape(18, 4))


def test_seeds(tmp_path):
    model = kiln.compile(parse(NOISE), seed=7)
    runs = [model(X) for _ in range(3)]
    assert_all_differ([draw for run in runs for draw in run])
    model.save(tmp_path / "7.kiln")
    model.reseed(7)
    for same in (model, kiln.load(tmp_path / "7.kiln"), kiln.compile(parse(NOISE), seed=7)):
        assert same.seed == 7
        np.testing.assert_array_equal([same(X) for _ in range(3)], runs)
    a, b, fixed = kiln.load(tmp_path / "7.kiln", seed=8)(X)
    assert_all_differ([a, b, *runs[0], *runs[1]])
    np.testing.assert_array_equal(fixed, runs[0][2])


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, "1"])
def test_bad_seeds(seed):
    with pytest.raises(kiln.Error, match="seed must be an integer from 0 to"):
        kiln.compile(parse(NOISE), seed=seed)


def test_concurrent_runs_share_one_sequence():
    model = kiln.compile(parse(NOISE), threads=1)
    in_turn = [model(X)[0].tobytes() for _ in range(2000)]
    model.reseed(0)
    with ThreadPoolExecutor(4) as pool:
        at_once = list(pool.map(lambda _: model(X)[0].tobytes(), range(2000)))
    assert len(set(at_once)) == 2000
    assert set(at_once) == set(in_turn)


def test_builds_for_each_value_of_an_input_do_not_repeat_each_other():
    text = """g (float[2, 2] x, int64[1] axes) => (y) {
        u = RandomUniformLike(x)
        y = Unsqueeze(u, axes)
    }"""
    model, x = kiln.compile(parse(text), seed=3), np.zeros((2, 2), np.float32)
    runs = [model(x, [axis]).ravel() for axis in (0, 1, 0)]
    assert_all_differ(runs)
    model.reseed(3)
    np.testing.assert_array_equal([model(x, [axis]).ravel() for axis in (0, 1, 0)], runs)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("RandomNormal<shape = [2], dtype = 6>()", "the type must be a float"),
        ("RandomNormal<shape = [-2, -3]>()", "RandomNormal: .*negative"),
        ("RandomUniform()", "attribute 'shape' is missing"),
        ("RandomUniformLike<low = 2.0>(x)", "the lower one come first"),
        ("Multinomial(x)", "the input must be a matrix"),
    ],
)
def test_bad_nodes(node, message):
    with pytest.raises(kiln.Error, match=message):
        kiln.compile(parse(f"g (float[4] x) => (y) {{ y = {node} }}"))


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(NOISE), "noise.onnx")
    np.save("x.npy", X)

    def run(*arguments):
        kiln_cli("run", *arguments, "--input=x.npy", "--output=y.npz")
        return np.load("y.npz")["a"]

    model = kiln.compile("noise.onnx", seed=5)
    kiln_cli("compile", "noise.onnx", "--seed=5", "-o", "noise.kiln")
    np.testing.assert_array_equal(run("noise.kiln"), model(X)[0])
    model.reseed(6)
    expected = model(X)[0]
    np.testing.assert_array_equal(run("noise.kiln", "--seed=6"), expected)
    assert "seed      5" in kiln_cli("inspect", "noise.kiln").stdout
    kiln_cli("check", "noise.onnx", "--seed=9")
    assert "other values" not in kiln_cli("tune", "noise.onnx", "--budget=0.5").stderr
    use_stand_in(monkeypatch)
    np.testing.assert_array_equal(run("noise.onnx", "--seed=6", "--target=sm_80"), expected)

"""`kiln profile`: what it counts and how it reports it. Nothing here depends on speed."""

import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest
import toys
from onnx import numpy_helper
from toys import ROOT, kiln_cli


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(graph, **shapes):
    model = toys.parse(graph)
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = rng.standard_normal(shape, dtype=np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    onnx.save(model, "net.onnx")
    return model


def save_two_layers():
    graph = """net (float[batch, 64] x) => (float[batch, 64] y) {
        [first] h = MatMul(x, a)
        [second] y = MatMul(h, b)
    }"""
    return save(graph, a=(64, 64), b=(64, 64))


def profile(*arguments):
    return json.loads(kiln_cli("profile", *arguments, "--json").stdout)


@pytest.mark.parametrize("rows", [3, 50])
def test_an_artifact_is_counted_at_its_actual_sizes(rows):
    save_two_layers()
    kiln_cli("compile", "net.onnx", "-o", "net.kiln")
    report = profile("net.kiln", "--shape", f"x={rows},64", "--threads", "2")
    (kernel,) = report["kernels"]
    assert report["threads"] == 2
    assert kernel["nodes"] == ["first", "second"]
    assert [launch["nodes"] for launch in kernel["launches"]] == [["first"], ["second"]]
    assert kernel["schedule"].startswith("#kiln.schedule<contraction")
    assert (kernel["calls"], kernel["share"]) == (2, 1)
    assert kernel["flops"] == kernel["nominal_flops"] == 2 * 2 * rows * 64 * 64
    assert kernel["bytes"] == 2 * 4 * (64 * 64 + 2 * rows * 64)


def test_figures_follow_from_the_counts_and_the_roofline():
    save_two_layers()
    report = profile("net.onnx", "--shape", "x=40,64", "-O0")
    peak = report["roofline"]["gflops"]
    bandwidths = [point["gbps"] for point in report["roofline"]["bandwidths"]]
    assert bandwidths == sorted(bandwidths, reverse=True)
    assert report["total"]["flops"] == 2 * 2 * 40 * 64 * 64
    assert sum(kernel["share"] for kernel in report["kernels"]) == pytest.approx(1)
    for kernel in report["kernels"]:
        flops, size, ms = kernel["flops"] / 1e6, kernel["bytes"] / 1e6, kernel["ms"]
        assert kernel["gflops"] == pytest.approx(flops / ms)
        assert kernel["gbps"] == pytest.approx(size / ms)
        assert kernel["roofline_ms"] == pytest.approx(max(flops / peak, size / bandwidths[0]))
        assert kernel["roofline_share"] == pytest.approx(kernel["roofline_ms"] / ms)


def save_many_operators(layers):
    """Each layer has its own sizes, and so its own kernels."""
    steps = "".join(
        f"""m{i} = MatMul(h{i}, w{i}) r{i} = Relu(m{i})
        n{i} = LayerNormalization(r{i}, g{i}) h{i + 1} = Softmax(n{i})\n"""
        for i in range(layers)
    )
    shapes = {f"w{i}": (8 + i, 9 + i) for i in range(layers)}
    shapes |= {f"g{i}": (9 + i,) for i in range(layers)}
    signature = f"(float[4, 8] h0) => (float[4, {8 + layers}] h{layers}, float[4, 8] y)"
    save(f"net {signature} {{ {steps} y = Exp(h0) }}", **shapes)


def test_operators_are_ranked_by_the_time_that_they_lose():
    save_many_operators(layers=2)
    report = profile("net.onnx")
    kernels = {kernel["name"]: kernel for kernel in report["kernels"]}
    operators = report["operators"]
    counts = {group["name"]: len(group["kernels"]) for group in operators}
    assert counts == {"matmul": 2, "layer_norm": 2, "softmax": 2, "elementwise": 1}
    assert sorted(name for group in operators for name in group["kernels"]) == sorted(kernels)

    def is_falling(rows, key):
        return [row[key] for row in rows] == sorted((row[key] for row in rows), reverse=True)

    assert is_falling(operators, "lost_ms")
    assert is_falling(report["kernels"], "ms")
    for group in operators:
        members = [kernels[name] for name in group["kernels"]]
        assert is_falling(members, "lost_ms")
        for key in ("calls", "ms", "flops", "lost_ms"):
            assert group[key] == pytest.approx(sum(kernel[key] for kernel in members))
    for kernel in kernels.values():
        assert kernel["lost_ms"] == pytest.approx(max(kernel["ms"] - kernel["roofline_ms"], 0))


def test_the_table_lists_only_the_kernels_that_lose_the_most():
    save_many_operators(layers=8)
    table = kiln_cli("profile", "net.onnx", "--html", "page.html").stdout
    assert "matmul (8 kernels)" in table
    assert table.count("tile = ") == 20
    assert "5 other kernels" in table
    assert Page("page.html").text.count("tile = ") == 25


def test_winograd_counts_the_products_that_it_makes():
    save(
        """net (float[1, 64, 32, 32] x) => (float[1, 64, 32, 32] y) {
            y = Conv<pads = [1, 1, 1, 1]>(x, w)
        }""",
        w=(64, 64, 3, 3),
    )
    (conv,) = (k for k in profile("net.onnx")["kernels"] if "winograd" in k["schedule"])
    share = 36 / 144 if "winograd4" in conv["schedule"] else 16 / 36
    assert conv["nominal_flops"] == 2 * 32 * 32 * 9 * 64 * 64
    assert conv["flops"] == pytest.approx(share * conv["nominal_flops"])


def test_a_gather_reads_only_its_rows():
    save(
        "net (int64[5] ids) => (float[5, 32] y) { [look] y = Gather(table, ids) }", table=(900, 32)
    )
    (gather,) = (k for k in profile("net.onnx")["kernels"] if "gather" in k["name"])
    assert (gather["flops"], gather["bytes"]) == (0, 5 * 8 + 2 * 5 * 32 * 4)


def test_a_loop_counts_each_step_and_a_branch_only_its_side():
    save("""net (int64 steps, bool which, float[7] x) => (float[7] y) {
        go = Constant<value = bool {1}>()
        z = Loop(steps, go, x) <body = step (int64 i, bool c, float[7] v) => (bool d, float[7] w) {
            d = Identity(c)
            [square] w = Mul(v, v)
        }>
        y = If(which) <then_branch = yes () => (float[7] a) { [taken] a = Exp(z) },
                       else_branch = no () => (float[7] b) { [skipped] b = Neg(z) }>
    }""")
    np.savez("in.npz", steps=np.int64(6), which=np.bool_(True), x=np.ones(7, np.float32))
    report = profile("net.onnx", "--input", "in.npz", "--trace", "trace.json")
    kernels = {node: kernel for kernel in report["kernels"] for node in kernel["nodes"]}
    assert (kernels["square"]["calls"], kernels["square"]["flops"]) == (6, 6 * 7)
    assert kernels["taken"]["calls"] == 1
    assert "skipped" not in kernels

    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert len(slices) == report["total"]["calls"]
    assert sum("square" in event["args"]["nodes"] for event in slices) == 6
    starts = [event["ts"] for event in slices]
    assert starts == sorted(starts)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def test_names_stay_text():
    model = save_two_layers()
    markup = '</summary><script src="a.js">&amp;{0}'
    model.graph.node[0].name = markup
    model.graph.node[1].name = "\x1b[2J\n" + "long/" * 60
    onnx.save(model, "<i>.onnx")
    table = kiln_cli("profile", "<i>.onnx", "--html", "page.html").stdout
    assert markup in table
    assert "\x1b" not in table
    assert max(map(len, table.splitlines())) <= 120

    page = Page("page.html")
    assert markup in page.text
    assert "<i>.onnx" in page.text
    assert not {"script", "link", "i"} & set(page.tags)
    assert page.tags.count("circle") == 1
    assert page.links == ["#kernel0"]


def test_a_model_with_no_kernel():
    onnx.save(toys.identity(np.zeros(3, np.float32)), "net.onnx")
    assert profile("net.onnx", "--html", "page.html")["kernels"] == []
    assert "nan" not in Path("page.html").read_text()


def test_an_unwritable_report_is_an_error():
    save_two_layers()
    result = kiln_cli("profile", "net.onnx", "--html", "missing/page.html", status=1)
    assert "missing/page.html: error: cannot write" in result.stderr


def test_the_example_keeps_its_three_schedules():
    report = profile(ROOT / "examples/schedules.mlir", "--shape", "x=12,1024")
    products = {k["nodes"][0]: k for k in report["kernels"] if k["flops"]}
    assert {k["flops"] for k in products.values()} == {2 * 12 * 1024 * 1024}
    assert "tile = [1, 16]" in products["naive"]["schedule"]
    assert "pack" not in products["tiled"]["schedule"]
    assert "pack = true" in products["tuned"]["schedule"]

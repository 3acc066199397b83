"""Times a stack of square layers with its weights in each format, beside the same stack in f32."""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

import kiln

FORMATS = ["w8", "w4", "ternary", "binary", "int8", "sparse"]

EXAMPLES = """examples:
  ./dev python -m bench.weights
  ./dev python -m bench.weights sparse --rows 128 --layers 4 --sizes 1024 --block 16 16
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=EXAMPLES, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("formats", nargs="*", metavar="FORMAT", help="of " + " ".join(FORMATS) + " (default: all)")
    add("--sizes", nargs="+", type=int, default=[4096, 4000, 4099], metavar="N")
    add("--layers", type=int, default=32, metavar="N")
    add("--rows", type=int, default=1, metavar="N", help="the batch")
    add("--threads", nargs="+", type=int, default=[1, 2], metavar="N")
    add("--rounds", type=int, default=7, metavar="N")
    add("--block", nargs=2, type=int, default=[16, 16], metavar="N", help="of sparse weights")
    add("--sparsity", type=float, default=0.8)
    arguments = parser.parse_args()
    if unknown := set(arguments.formats) - set(FORMATS):
        parser.error("unknown format: " + ", ".join(sorted(unknown)))
    return arguments


def make_weights(size: int, layers: int, block: list[int], sparsity: float) -> Any:
    """A tall matrix. Each layer is a window of it, one row of blocks below the one before."""
    rng = np.random.default_rng(0)
    shape = (size + layers * block[0], size)
    weights = rng.standard_normal(shape, np.float32) / np.float32(size * (1 - sparsity)) ** 0.5
    kept = rng.random([-(-n // side) for n, side in zip(shape, block, strict=True)]) >= sparsity
    return weights * kept.repeat(block[0], 0).repeat(block[1], 1)[: shape[0], :size]


def write_model(path: Path, weights: Any, rows: int, layers: int) -> None:
    size = weights.shape[1]
    stride = (len(weights) - size) // layers * size * weights.itemsize
    weights.tofile(path.with_suffix(".data"))
    nodes, tensors = [], []
    for i in range(layers):
        tensor = TensorProto(name=f"w{i}", data_type=TensorProto.FLOAT, dims=[size, size])
        tensor.data_location = TensorProto.EXTERNAL
        place = {"location": f"{path.stem}.data", "offset": i * stride, "length": size * size * 4}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        tensors.append(tensor)
        nodes.append(helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"]))
    first, last = (
        helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, [rows, size]) for i in (0, layers)
    )
    graph = helper.make_graph(nodes, "stack", [first], [last], tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)


def build(folder: Path, size: int, name: str, arguments: argparse.Namespace) -> Path:
    sparsity = arguments.sparsity if name == "sparse" else 0
    source, artifact = folder / "stack.onnx", folder / f"{name}-{size}.kiln"
    weights = make_weights(size, arguments.layers, arguments.block, sparsity)
    write_model(source, weights, arguments.rows, arguments.layers)
    kiln.compile(source, quantize=None if name in ("f32", "sparse") else name).save(artifact)
    return artifact


def time_in_turn(files: list[Path], rows: int, threads: int, rounds: int) -> Any:
    """The seconds of a call, as [round][file]."""
    models = [kiln.load(file, threads=threads) for file in files]
    sizes = [int(file.stem.split("-")[1]) for file in files]
    feeds = [np.random.default_rng(1).standard_normal((rows, n), np.float32) for n in sizes]
    seconds = np.zeros((rounds + 1, len(models)))
    for round_seconds in seconds:
        for i, (model, feed) in enumerate(zip(models, feeds, strict=True)):
            start = time.perf_counter()
            model(feed)
            round_seconds[i] = time.perf_counter() - start
    return seconds[1:]  # The first round maps the weights.


def main() -> None:
    arguments = parse_arguments()
    os.environ["KILN_CACHE_SIZE"] = "0"
    base = arguments.sizes[0]
    cases = [("f32", base)]
    cases += [(name, size) for name in arguments.formats or FORMATS for size in arguments.sizes]
    with tempfile.TemporaryDirectory() as folder:
        files = [build(Path(folder), size, name, arguments) for name, size in cases]
        os.sync()
        print(f"| Weights | Size | Threads | MB | ms | GB/s | Of f32 | Of size {base} |")
        print("|---|--:|--:|--:|--:|--:|--:|--:|")
        for threads in arguments.threads:
            seconds = time_in_turn(files, arguments.rows, threads, arguments.rounds)
            speeds = np.array([size**2 for _, size in cases]) / seconds
            for i, (name, size) in enumerate(cases):
                length, median = files[i].stat().st_size, np.median(seconds[:, i])
                of_f32, of_base = (
                    np.median(speeds[:, i] / speeds[:, j]) for j in (0, cases.index((name, base)))
                )
                print(
                    f"| {name} | {size} | {threads} | {length / 1e6:.0f} | {median * 1e3:.1f} "
                    f"| {length / median / 1e9:.1f} | {of_f32:.2f} | {of_base:.2f} |"
                )


if __name__ == "__main__":
    main()

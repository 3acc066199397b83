"""The workloads, and how each is checked and timed."""

import ctypes
import statistics
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from examples.kernels import attention, layer_norm, matmul, softmax, ternary_matmul, vector_add
from kiln.testing import do_bench

Run = Callable[[], Any]


def call(kernel: Callable[..., Any], shape: torch.Size, *inputs: torch.Tensor) -> Run:
    """PyTorch allocates the results of both sides."""
    arrays = [tensor.numpy() for tensor in inputs]
    return lambda: kernel(*arrays, torch.empty(shape).numpy())


def list_workloads() -> Iterator[tuple[str, Run, Run]]:
    x, y = torch.randn(2, 2**20)
    yield f"Vector add {len(x)}", call(vector_add.add, x.shape, x, y), partial(torch.add, x, y)
    sizes = [(4096, 128), (256, 781), (1024, 1100), (512, 4096)]
    for rows, width in sizes:
        x = torch.randn(rows, width)
        yield f"Softmax {rows}x{width}", call(softmax.softmax, x.shape, x), partial(x.softmax, 1)
    for rows, width in sizes:
        x, (gain, bias) = torch.randn(rows, width), torch.randn(2, width)
        ours = call(layer_norm.layer_norm, x.shape, x, gain, bias)
        theirs = partial(functional.layer_norm, x, (width,), gain, bias)
        yield f"Layer norm {rows}x{width}", ours, theirs

    (x, dy), (gain, bias) = torch.randn(2, 1024, 1100), torch.randn(2, 1100)
    ours = call(layer_norm.layer_norm_backward, x.shape, x, gain, dy)
    _, mean, scale = torch.native_layer_norm(x, (1100,), gain, bias, 1e-5)
    backward = torch.ops.aten.native_layer_norm_backward
    theirs = partial(backward, dy, x, (1100,), mean, scale, gain, bias, [True] * 3)
    yield "Layer norm backward 1024x1100", ours, theirs

    for size in (512, 1000, 1024, 2048):
        a, b = torch.randn(2, size, size)
        yield f"Matmul {size} cubed", call(matmul.matmul, a.shape, a, b), partial(a.matmul, b)
    for heads, length, features in [(8, 1024, 64), (2, 4096, 128)]:
        q, k, v = torch.randn(3, 1, heads, length, features)
        ours = call(attention.attention, q[0].shape, q[0], k[0], v[0])
        theirs = partial(functional.scaled_dot_product_attention, q, k, v, is_causal=True)
        yield f"Causal attention {heads}x{length}x{features}", ours, theirs

    x, weights = torch.randn(16, 2048), torch.randint(-1, 2, (2048, 2048))
    packed = torch.from_numpy(ternary_matmul.pack(weights.numpy()))
    ours = call(ternary_matmul.ternary_matmul, x.shape, x, packed)
    yield "Ternary matmul 16x2048x2048", ours, partial(x.matmul, weights.float())


def check(name: str, ours: Any, theirs: Any) -> None:
    pairs = zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]
    for found, expected in pairs:
        found = torch.from_numpy(found).reshape(expected.shape)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4, msg=f"{name} is wrong")


def compare(ours: Run, theirs: Run, rounds: int) -> tuple[float, float]:
    """Kiln's milliseconds, and the median over the rounds of PyTorch's time over Kiln's."""
    times = [
        [do_bench(side, 2, 15, return_mode="median") for side in (ours, theirs)]
        for _ in range(rounds)
    ]
    return statistics.median(x for x, _ in times), statistics.median(y / x for x, y in times)


def time_launches() -> None:
    """Each kernel is compiled afresh, by a compiler that is loaded already."""
    x, y = torch.randn(2, 64, 64)
    row = x[0].clone()
    vector_add.add_blocks[(1,)](x, x, y, 64, BLOCK=64)
    launches: dict[str, Run] = {
        "Vector add": lambda: vector_add.add_blocks[(0,)](x, x, y, 64, BLOCK=1024),
        "Softmax": lambda: softmax.softmax_rows[(0,)](x, y, 64, BLOCK=512),
        "Layer norm": lambda: layer_norm.normalise_rows[(0,)](x, row, row, y, 64, BLOCK=512),
        "Matmul": lambda: matmul.multiply.fn[(0,)](
            x, x, y, 64, 64, 64, (64, 1), (64, 1), BM=128, BN=128, BK=32
        ),
        "Attention": lambda: attention.attend[(0,)](x, x, x, y, 64, 0.5, D=32, BLOCK=64),
    }
    print("| Kernel | First launch, s | A later one, of no programs, µs |\n|---|--:|--:|")
    for name, launch in launches.items():
        first = timeit.timeit(launch, number=1)
        later = statistics.median(timeit.repeat(launch, number=1000, repeat=25))
        print(f"| {name} | {first:.2f} | {1e3 * later:.1f} |")


def keep_freed_memory() -> None:
    """Otherwise either side may pay for fresh pages, which can cost more than its kernel."""
    for trim_or_mmap_threshold, size in ((-1, 2**30), (-3, 2**25)):
        ctypes.CDLL(None).mallopt(trim_or_mmap_threshold, size)


def run(words: list[str], thread_counts: list[int], rounds: int) -> None:
    keep_freed_memory()
    if not words:
        time_launches()
    print("\n| Workload | Kiln, ms | PyTorch eager |\n|---|--:|--:|")
    for name, ours, theirs in list_workloads():
        if words and not any(word.lower() in name.lower() for word in words):
            continue
        results = []
        for threads in thread_counts:
            torch.set_num_threads(threads)
            check(name, ours(), theirs())
            results.append(compare(ours, theirs, rounds))
        times = " / ".join(f"{milliseconds:.3g}" for milliseconds, _ in results)
        print(f"| {name} | {times} | {' / '.join(f'{ratio:.2f}' for _, ratio in results)} |")

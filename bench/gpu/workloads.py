"""The GPU benchmark's workloads, made from seeds: a model for Kiln, and the same work for peers."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from bench.gpu.bert import Bert

_TYPES = {torch.float32: "f32", torch.float16: "f16", torch.int32: "i32", torch.int8: "i8"}


class Peer(NamedTuple):
    name: str
    call: Callable[[], Tensor]
    goal: float | None = None
    """The peer's time over Kiln's."""
    is_compiled: bool = False


@dataclass(frozen=True)
class Workload:
    model: Path
    inputs: dict[str, Tensor]
    expected: Tensor
    """The output `y`, computed in f32 or better."""
    peers: list[Peer]
    flags: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Builder:
    """Activations are f16. With `dynamic`, only Kiln has to do without the batch and length."""

    folder: Path
    device: torch.device

    @property
    def is_rehearsal(self) -> bool:
        return bool(self.device.type == "cpu")

    def build(self, name: str) -> Workload:
        torch.manual_seed(0)
        make, sizes, tiny_sizes = WORKLOADS[name]
        return make(self, *(tiny_sizes if self.is_rehearsal else sizes))

    def matmul(self, rows: int, size: int, dynamic: bool = False) -> Workload:
        a, b = self._random(rows, size), self._random(size, size)
        inputs, expected = {"a": a, "b": b}, a.float() @ b.float()
        triton = self._compile(torch.matmul, max_autotune_gemm_backends="TRITON")
        peers = [
            Peer("cuBLAS", lambda: a @ b, 0.9),
            Peer("Triton", partial(triton, a, b), is_compiled=True),
        ]
        axes = {"a": [0], "y": [0]} if dynamic else {}
        model = self._write("matmul %a, %b", inputs, {}, expected.half(), axes)
        return Workload(model, inputs, expected, peers)

    def narrow_weights(self, bits: int, rows: int, size: int) -> Workload:
        """Constant weights with a scale for each 128. The peer has them in f16."""
        groups = size // 128
        x, w = self._random(rows, groups, 128), self._integers(bits, groups, 128, size)
        scales = (self._random(groups, 1, size).abs() + 1) / 2**bits
        weights = (w.float() * scales.float()).flatten(0, 1)
        expected = x.float().flatten(1) @ weights
        peers = [Peer("cuBLAS, f16", partial(torch.matmul, x.flatten(1), weights.half()))]
        op = "grouped_matmul %x, %w scale %s"
        model = self._write(op, {"x": x}, {"w": w, "s": scales}, expected)
        return Workload(model, {"x": x}, expected, peers)

    def int8_matmul(self, size: int) -> Workload:
        x, w = self._integers(8, size, size), self._integers(8, size, size)
        expected = x.double() @ w.double()
        peers = [Peer("cuBLAS", partial(torch._int_mm, x, w.T.contiguous().T))]
        model = self._write("quantized_matmul %x, %w", {"x": x}, {"w": w}, expected.int())
        return Workload(model, {"x": x}, expected, peers)

    def conv(self, batch: int, size: int, channels: int) -> Workload:
        """3x3, with channels innermost and constant weights."""
        x, w = self._random(batch, size, size, channels), self._random(channels, channels, 3, 3) / 8
        packed = w.contiguous(memory_format=torch.channels_last)

        def convolve(x: Tensor, w: Tensor) -> Tensor:
            return functional.conv2d(x.permute(0, 3, 1, 2), w, padding=1).permute(0, 2, 3, 1)

        expected = convolve(x.float(), w.float())
        triton = self._compile(convolve, max_autotune_conv_backends="TRITON")
        peers = [
            Peer("cuDNN", partial(convolve, x, packed), 0.8),
            Peer("Triton", partial(triton, x, packed), is_compiled=True),
        ]
        op = "conv %x, %w strides [1, 1] dilations [1, 1] pads [1, 1, 1, 1] channels_last"
        model = self._write(op, {"x": x}, {"w": w}, expected.half())
        return Workload(model, {"x": x}, expected, peers)

    def attention(
        self, batch: int, heads: int, length: int, features: int, dynamic: bool = False
    ) -> Workload:
        inputs = {name: self._random(batch, heads, length, features) for name in "qkv"}
        causal = partial(functional.scaled_dot_product_attention, is_causal=True)

        def fused(backend: SDPBackend) -> Tensor:
            with sdpa_kernel(backend):
                return causal(*inputs.values())

        @cache
        def get_mask() -> object:
            sizes = None, None, length, length
            return create_block_mask(lambda b, h, query, key: query >= key, *sizes, self.device)

        flex = partial(self._compile(flex_attention), *inputs.values())
        peers = [
            Peer("FlashAttention", partial(fused, SDPBackend.FLASH_ATTENTION), 1.0),
            Peer("cuDNN", partial(fused, SDPBackend.CUDNN_ATTENTION)),
            Peer("Triton", lambda: flex(block_mask=get_mask()), is_compiled=True),
        ]
        expected = causal(*(x.float() for x in inputs.values()))
        op = f"attention %q, %k, %v scale {features**-0.5} causal"
        axes = {name: [0, 2] for name in "qkvy"} if dynamic else {}
        model = self._write(op, inputs, {}, expected.half(), axes)
        return Workload(model, inputs, expected, peers)

    def bert(self, layers: int, width: int, dynamic: bool = False) -> Workload:
        network, ids = Bert(layers, width).eval(), torch.randint(Bert.WORDS, (1, 128))
        model = self.folder / "model.onnx"
        names: dict[str, Any] = {"input_names": ["ids"], "output_names": ["y"]}
        if dynamic:
            names["dynamic_axes"] = {"ids": {0: "batch", 1: "length"}}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(network, (ids,), model, opset_version=17, dynamo=False, **names)
        expected = network(ids)
        network, ids = network.to(self.device, torch.float16), ids.to(self.device)
        peers = [
            Peer("eager", partial(network, ids)),
            Peer("torch.compile", partial(self._compile(network), ids), 1.0, is_compiled=True),
        ]
        return Workload(model, {"ids": ids}, expected, peers, ["--precision=f16"])

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(self.device, torch.float16)

    def _integers(self, bits: int, *shape: int) -> Tensor:
        limit = 2 ** (bits - 1)
        return torch.randint(-limit, limit, shape, dtype=torch.int8).to(self.device)

    def _compile(self, function: Callable[..., Any], **options: str) -> Any:
        if self.is_rehearsal:
            return function
        return torch.compile(function, dynamic=False, options={"max_autotune": True, **options})

    def _write(
        self,
        op: str,
        inputs: dict[str, Tensor],
        constants: dict[str, Tensor],
        y: Tensor,
        dynamic_axes: dict[str, list[int]] | None = None,
    ) -> Path:
        """A model of one kiln op, which reads `inputs` and then `constants`."""
        types = {}
        for name, tensor in (inputs | constants | {"y": y}).items():
            dynamic = (dynamic_axes or {}).get(name, [])
            dims = ["?" if axis in dynamic else str(n) for axis, n in enumerate(tensor.shape)]
            types[name] = f"tensor<{'x'.join(dims)}x{_TYPES[tensor.dtype]}>"
        result = types.pop("y")
        arguments = ", ".join(f'%{name}: {types[name]} {{kiln.name = "{name}"}}' for name in inputs)
        lines = [f'func.func @main({arguments}) -> ({result} {{kiln.name = "y"}}) {{']
        for name, tensor in constants.items():
            data = tensor.cpu().numpy().tobytes().hex()
            lines.append(f'%{name} = kiln.constant dense<"0x{data}"> : {types[name]}')
        lines.append(f"%y = kiln.{op} : ({', '.join(types.values())}) -> {result}")
        path = self.folder / "model.mlir"
        path.write_text("\n".join([*lines, f"return %y : {result}", "}"]))
        return path


Sizes = tuple[int, ...]
WORKLOADS: dict[str, tuple[Callable[..., Workload], Sizes, Sizes]] = {
    "matmul-4096": (Builder.matmul, (4096, 4096), (64, 64)),
    "matmul-1024": (Builder.matmul, (1024, 1024), (32, 32)),
    "matmul-1000x4096-dynamic": (partial(Builder.matmul, dynamic=True), (1000, 4096), (50, 64)),
    "w4-1x4096": (Builder.narrow_weights, (4, 1, 4096), (4, 1, 128)),
    "w8-256x4096": (Builder.narrow_weights, (8, 256, 4096), (8, 16, 128)),
    "int8-4096": (Builder.int8_matmul, (4096,), (64,)),
    "conv-32x56x56x64": (Builder.conv, (32, 56, 64), (1, 8, 32)),
    "conv-32x14x14x256": (Builder.conv, (32, 14, 256), (2, 4, 32)),
    "conv-2x256x256x64": (Builder.conv, (2, 256, 64), (1, 16, 64)),
    "attention-4x16x4096x64": (Builder.attention, (4, 16, 4096, 64), (1, 2, 64, 64)),
    "attention-4x16x4096x128": (Builder.attention, (4, 16, 4096, 128), (1, 1, 64, 128)),
    "attention-2x16x1000x128-dynamic": (
        partial(Builder.attention, dynamic=True),
        (2, 16, 1000, 128),
        (1, 1, 50, 128),
    ),
    "bert-base-128-dynamic": (partial(Builder.bert, dynamic=True), (12, 768), (1, 64)),
    "bert-base-128": (Builder.bert, (12, 768), (1, 64)),
}
"""For each name, what builds it, its sizes, and those for a rehearsal. Attention is causal."""

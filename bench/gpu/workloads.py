"""The f16 workloads of the GPU benchmark: a model for Kiln, and the same work for each peer."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Peer = Callable[[], Tensor]


@dataclass(frozen=True)
class Workload:
    name: str
    model: Path
    inputs: dict[str, Tensor]
    expected: Tensor
    """The output `y`, computed in f32."""
    peers: dict[str, Peer]
    """The first is the one that `goal` refers to."""
    goal: float
    """The peer's time over Kiln's."""
    flags: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Builder:
    folder: Path
    device: torch.device

    @property
    def is_rehearsal(self) -> bool:
        return bool(self.device.type == "cpu")

    def build_all(self) -> list[Workload]:
        torch.manual_seed(0)
        if self.is_rehearsal:
            return [
                self.matmul(64),
                self.conv(1, 8, 32),
                self.attention(1, 2, 64),
                self.bert(1, 64),
            ]
        return [
            self.matmul(4096),
            self.matmul(1024),
            self.conv(32, 56, 64),
            self.conv(32, 14, 256),
            self.attention(4, 16, 4096),
            self.bert(12, 768),
        ]

    def matmul(self, size: int) -> Workload:
        a, b = self._random(size, size), self._random(size, size)
        name, inputs, expected = f"matmul-{size}", {"a": a, "b": b}, a.float() @ b.float()
        peers: dict[str, Peer] = {
            "cuBLAS": lambda: a @ b,
            "Triton": partial(
                self._compile(torch.matmul, max_autotune_gemm_backends="TRITON"), a, b
            ),
        }
        model = self._write(name, "matmul %a, %b", inputs, expected)
        return Workload(name, model, inputs, expected, peers, 0.9)

    def conv(self, batch: int, size: int, channels: int) -> Workload:
        """3x3, with channels innermost and constant weights."""
        x, w = self._random(batch, size, size, channels), self._random(channels, channels, 3, 3) / 8
        packed = w.contiguous(memory_format=torch.channels_last)

        def convolve(x: Tensor, w: Tensor) -> Tensor:
            return functional.conv2d(x.permute(0, 3, 1, 2), w, padding=1).permute(0, 2, 3, 1)

        name, expected = f"conv-{batch}x{size}x{size}x{channels}", convolve(x.float(), w.float())
        compiled = self._compile(convolve, max_autotune_conv_backends="TRITON")
        peers: dict[str, Peer] = {
            "cuDNN": partial(convolve, x, packed),
            "Triton": partial(compiled, x, packed),
        }
        op = "conv %x, %w strides [1, 1] dilations [1, 1] pads [1, 1, 1, 1] channels_last"
        model = self._write(name, op, {"x": x}, expected, weight=w)
        return Workload(name, model, {"x": x}, expected, peers, 0.8)

    def attention(self, batch: int, heads: int, length: int) -> Workload:
        inputs = {name: self._random(batch, heads, length, 64) for name in "qkv"}
        causal = partial(functional.scaled_dot_product_attention, is_causal=True)

        def fused(backend: SDPBackend) -> Tensor:
            with sdpa_kernel(backend):
                return causal(*inputs.values())

        mask = create_block_mask(
            lambda batch, head, query, key: query >= key, None, None, length, length, self.device
        )
        peers: dict[str, Peer] = {
            "FlashAttention": partial(fused, SDPBackend.FLASH_ATTENTION),
            "cuDNN": partial(fused, SDPBackend.CUDNN_ATTENTION),
            "Triton": partial(self._compile(flex_attention), *inputs.values(), block_mask=mask),
        }
        name = f"causal-attention-{batch}x{heads}x{length}x64"
        expected = causal(*(x.float() for x in inputs.values()))
        model = self._write(name, "attention %q, %k, %v scale 0.125 causal", inputs, expected)
        return Workload(name, model, inputs, expected, peers, 1.0)

    def bert(self, layers: int, width: int) -> Workload:
        network, ids = Bert(layers, width).eval(), torch.randint(Bert.WORDS, (1, 128))
        name = f"bert-{layers}x{width}-length-128"
        model = self.folder / f"{name}.onnx"
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            names: dict[str, Any] = {"input_names": ["ids"], "output_names": ["y"]}
            torch.onnx.export(network, (ids,), model, opset_version=17, dynamo=False, **names)
        expected = network(ids)
        network, ids = network.to(self.device, torch.float16), ids.to(self.device)
        peers: dict[str, Peer] = {
            "torch.compile": partial(self._compile(network), ids),
            "eager": partial(network, ids),
        }
        return Workload(name, model, {"ids": ids}, expected, peers, 1.0, ["--precision=f16"])

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(self.device, torch.float16)

    def _compile(self, function: Callable[..., Any], **options: str) -> Any:
        if self.is_rehearsal:
            return function
        return torch.compile(function, dynamic=False, options={"max_autotune": True, **options})

    def _write(
        self, name: str, op: str, inputs: dict[str, Tensor], y: Tensor, weight: Tensor | None = None
    ) -> Path:
        """A model of one kiln op, which reads `inputs` and then the constant `%w`."""

        def type_of(tensor: Tensor) -> str:
            return f"tensor<{'x'.join(map(str, tensor.shape))}xf16>"

        arguments = [f'%{x}: {type_of(t)} {{kiln.name = "{x}"}}' for x, t in inputs.items()]
        lines = [
            f'func.func @main({", ".join(arguments)}) -> ({type_of(y)} {{kiln.name = "y"}}) {{'
        ]
        types = list(map(type_of, inputs.values()))
        if weight is not None:
            types.append(type_of(weight))
            data = weight.cpu().numpy().tobytes().hex()
            lines.append(f'%w = kiln.constant dense<"0x{data}"> : {types[-1]}')
        lines.append(f"%y = kiln.{op} : ({', '.join(types)}) -> {type_of(y)}")
        path = self.folder / f"{name}.mlir"
        path.write_text("\n".join([*lines, f"return %y : {type_of(y)}", "}"]))
        return path


class Bert(nn.Module):
    """BERT's encoder with random weights, for a machine without the `transformers` package."""

    WORDS = 30522

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.words = nn.Embedding(self.WORDS, width)
        self.positions = nn.Parameter(torch.randn(512, width))
        self.norm = nn.LayerNorm(width)
        self.layers = nn.Sequential(*(BertLayer(width) for _ in range(layers)))

    def forward(self, ids: Tensor) -> Tensor:
        return self.layers(self.norm(self.words(ids) + self.positions[: ids.shape[1]]))


class BertLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in "qkv")
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        heads = (p(x).view(*x.shape[:2], -1, 64).transpose(1, 2) for p in self.projections)
        attended = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = self.norms[0](x + self.mix(attended))
        return self.norms[1](x + self.mlp(x))

"""PyTorch layers that train in PyTorch and run on Kiln's kernels."""

from typing import Any

import sympy
import torch
from torch import Tensor

from kiln._model import Model
from kiln._options import Options
from kiln._torch import tensors
from kiln._torch.builder import Builder
from kiln._torch.fingerprints import get_fingerprint
from kiln._torch.ops.quantization import round_rows, ternary_linear
from kiln._torch.types import TensorType


class BitLinear(torch.nn.Linear):
    """`nn.Linear` as in BitNet b1.58: weights of -1, 0 and 1 with one scale, and 8-bit inputs.

    Training rounds both in the forward pass and lets gradients pass straight through. In eval
    mode, a tensor on the CPU that needs no gradients goes to Kiln's ternary kernel, which is
    compiled at the first call and again when the parameters have changed.
    """

    _kernel: tuple[object, Model] | None = None

    def ternary_weight(self) -> tuple[Tensor, Tensor]:
        """The levels in int8, and their scale, which is the weights' mean magnitude."""
        weight = self.weight.detach().float()
        scale = weight.abs().mean().clamp(min=torch.finfo(torch.float32).tiny)
        return (weight / scale).round().clamp(-1, 1).to(torch.int8), scale

    def forward(self, x: Tensor) -> Tensor:
        if self.training or (x.requires_grad and torch.is_grad_enabled()):
            levels, scale = self.ternary_weight()
            weight = _pass_through(self.weight, levels * scale)
            rows = _pass_through(x, round_rows(x.float()))
            return torch.nn.functional.linear(rows, weight, self.bias)
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or not x.is_cpu:
            y = torch.ops.kiln.ternary_linear(x.float(), *self.ternary_weight())
            return (y if self.bias is None else y + self.bias).to(x.dtype)
        (y,) = tensors.run(self._get_kernel(), {"x": x.float().reshape(-1, x.shape[-1])})
        return y.reshape(*x.shape[:-1], self.out_features).to(x.dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kernel": None}

    def _get_kernel(self) -> Model:
        state = [get_fingerprint(p) for p in (self.weight, self.bias) if p is not None]
        if self._kernel is None or self._kernel[0] != state:
            self._kernel = state, self._compile()
        return self._kernel[1]

    def _compile(self) -> Model:
        levels, scale = self.ternary_weight()
        bias = torch.zeros(self.out_features) if self.bias is None else self.bias.detach().float()
        g, shape = Builder(), (sympy.Symbol("rows", integer=True), self.in_features)
        x = g.argument("x", TensorType(shape, torch.float32), ["", ""])
        y = ternary_linear(g, x, g.weight(levels), g.weight(scale)) + g.weight(bias)
        source = g.finish(type(self).__name__, {"y": y})
        with Options().compile(source) as fd:
            return Model(fd, source.name, None, None, None)


def _pass_through(x: Tensor, rounded: Tensor) -> Tensor:
    """The value of `rounded`, with the gradient of `x`."""
    return rounded.detach().to(x.dtype) + (x - x.detach())

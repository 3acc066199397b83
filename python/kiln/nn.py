"""PyTorch layers that train in PyTorch and run on Kiln's kernels."""

from typing import Any

import torch
from torch import Tensor

from kiln._compile import Options, Source
from kiln._model import Model
from kiln._torch import tensors
from kiln._torch.fingerprints import get_fingerprint
from kiln._torch.ops.quantization import round_rows

_PRODUCT = """
func.func @main(%x: tensor<?x{depth}xf32> {{kiln.name = "x"}}) -> tensor<?x{width}xf32> {{
  %levels = kiln.constant dense_resource<levels> : tensor<{depth}x{width}xi8>
  %scale = kiln.constant dense_resource<scale> : tensor<f32>
  %bias = kiln.constant dense_resource<bias> : tensor<{width}xf32>
  %weight = kiln.dequantize %levels scale %scale {{kiln.activations = "i8"}}
      : (tensor<{depth}x{width}xi8>, tensor<f32>) -> tensor<{depth}x{width}xf32>
  %product = kiln.matmul %x, %weight
      : (tensor<?x{depth}xf32>, tensor<{depth}x{width}xf32>) -> tensor<?x{width}xf32>
  %y = kiln.add %product, %bias
      : (tensor<?x{width}xf32>, tensor<{width}xf32>) -> tensor<?x{width}xf32>
  return %y : tensor<?x{width}xf32>
}}
"""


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
        parts = {"levels": levels.T, "scale": scale, "bias": bias}
        weights = {name: tensors.as_bytes(tensor) for name, tensor in parts.items()}
        text = _PRODUCT.format(depth=self.in_features, width=self.out_features)
        source = Source(type(self).__name__, mlir=text, weights=weights)
        with Options().compile(source) as fd:
            return Model(fd, source.name, None, None, None)


def _pass_through(x: Tensor, rounded: Tensor) -> Tensor:
    """The value of `rounded`, with the gradient of `x`."""
    return rounded.detach().to(x.dtype) + (x - x.detach())

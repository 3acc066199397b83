"""Builds each workload as a PyTorch module with seeded random weights, and exports it."""

import functools
import math
import pkgutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from bench.workloads import Workload


class Matmul(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b


class LinearGelu(nn.Sequential):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(nn.Linear(inputs, outputs), nn.GELU())


class ConvRelu(nn.Sequential):
    def __init__(self, channels: int, window: int) -> None:
        super().__init__(nn.Conv2d(channels, channels, window, padding=window // 2), nn.ReLU())


class CausalAttention(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


KERNELS = {cls.__name__: cls for cls in (Matmul, LinearGelu, ConvRelu, CausalAttention)}


class Positional(nn.Module):
    """Gives a `transformers` model positional inputs and a tuple of outputs."""

    def __init__(self, model: nn.Module, workload: Workload) -> None:
        super().__init__()
        self.model = model
        self.workload = workload

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        result = self.model(**dict(zip(self.workload.inputs, inputs, strict=True)))
        return tuple(result[name] for name in self.workload.outputs)


def example_inputs(workload: Workload, seed: int = 0) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, workload.make_inputs(seed).values()))


def find_constructor(workload: Workload) -> Callable[[], nn.Module]:
    """Imports the code of the workload's network."""
    if workload.network in KERNELS:
        return functools.partial(KERNELS[workload.network], **workload.config)
    if "." in workload.network:
        return functools.partial(pkgutil.resolve_name(workload.network), **workload.config)
    import transformers  # Takes seconds, which the other workloads need not pay.

    model_class = getattr(transformers, workload.network)
    return lambda: Positional(model_class(model_class.config_class(**workload.config)), workload)


def build_network(workload: Workload) -> nn.Module:
    construct = find_constructor(workload)
    torch.manual_seed(0)
    network = construct().eval().requires_grad_(False)
    _randomize(network)
    _calibrate_batch_norms(network, workload)
    return network


def to_arrays(result: Tensor | tuple[Tensor, ...]) -> list[Any]:
    return [tensor.numpy() for tensor in ([result] if isinstance(result, Tensor) else result)]


def evaluate(network: nn.Module, workload: Workload) -> tuple[list[Any], int]:
    """The outputs, and two operations for each multiply-add of matmuls and convolutions."""
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    with FlopCounterMode(display=False, custom_mapping={attention: _count_attention}) as counter:
        outputs = to_arrays(network(*example_inputs(workload)))
    return outputs, counter.get_total_flops()


def export(network: nn.Module, workload: Workload, build: str, path: Path) -> None:
    symbols = {
        name: {axis: dim for axis, dim in enumerate(spec.shape) if isinstance(dim, str)}
        for name, spec in workload.inputs.items()
    }
    # Only the TorchScript exporter writes opset 17 directly.
    options: dict[str, Any] = {"dynamo": workload.opset > 17}
    if build == "dynamic" and options["dynamo"]:
        shapes = tuple(symbols.values())
        options["dynamic_shapes"] = (shapes,) if isinstance(network, Positional) else shapes
    elif build == "dynamic":
        options["dynamic_axes"] = symbols
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            example_inputs(workload),
            path,
            input_names=list(workload.inputs),
            output_names=workload.outputs,
            opset_version=workload.opset,
            external_data=False,
            **options,
        )


def _count_attention(
    query: torch.Size,
    key: torch.Size,
    value: torch.Size,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: object,
) -> int:
    """Leaves out the scores that a causal mask hides."""
    *batch, queries, depth = query
    seen = (min(row + 1, key[-2]) if is_causal else key[-2] for row in range(queries))
    return int(2 * math.prod(batch) * sum(seen) * (depth + value[-1]))


def _randomize(network: nn.Module) -> None:
    """Keeps activations near unit size, and leaves no bias at 0 and no scale at 1.

    With the stock initialisation MobileNetV2's output underflows and attention is almost uniform,
    so a wrong result could pass the check.
    """
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.weight.normal_(std=(2 * layer.weight[0].numel()) ** -0.5)
        elif isinstance(layer, nn.BatchNorm2d | nn.LayerNorm):
            layer.weight.uniform_(0.7, 1.3)
        else:
            continue
        if layer.bias is not None:
            layer.bias.normal_(std=0.05)


def _calibrate_batch_norms(network: nn.Module, workload: Workload) -> None:
    norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    if not norms:
        return
    for norm in norms:
        norm.momentum = 1.0
        norm.train()
    samples = [example_inputs(workload, seed) for seed in (1, 2)]
    network(*map(torch.cat, zip(*samples, strict=True)))
    network.eval()

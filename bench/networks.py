"""Builds each workload as a PyTorch module with seeded random weights, and exports it."""

import warnings
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.workloads import Workload

OPSET = 17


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


def build_network(workload: Workload) -> nn.Module:
    torch.manual_seed(0)
    network: nn.Module
    if workload.network in KERNELS:
        network = KERNELS[workload.network](**workload.config)
    else:
        import transformers  # Takes seconds, which the kernel workloads need not pay.

        model_class = getattr(transformers, workload.network)
        network = Positional(model_class(model_class.config_class(**workload.config)), workload)
    network.eval().requires_grad_(False)
    _randomize(network)
    _calibrate_batch_norms(network, workload)
    return network


def export(network: nn.Module, workload: Workload, build: str, path: Path) -> None:
    symbols = {
        name: {axis: dim for axis, dim in enumerate(spec.shape) if isinstance(dim, str)}
        for name, spec in workload.inputs.items()
    }
    with warnings.catch_warnings(action="ignore"):
        # Only the TorchScript exporter writes opset 17 directly.
        torch.onnx.export(
            network,
            example_inputs(workload),
            path,
            input_names=list(workload.inputs),
            output_names=workload.outputs,
            dynamic_axes=symbols if build == "dynamic" else None,
            opset_version=OPSET,
            dynamo=False,
        )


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

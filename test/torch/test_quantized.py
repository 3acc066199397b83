"""Quantisation-aware training, `quantize=` on both routes, `BitLinear` and pruning."""

import copy

import numpy as np
import pytest
import torch
from test_backend import run_python
from torch import nn
from torch.ao import quantization
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize
from torch_support import check

import kiln
from kiln.nn import BitLinear

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.ao.quantization|reduce_range)")


def get_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def count(model, kernel):
    return sum(k.name.startswith(kernel) and "_rows" not in k.name for k in model.kernels)


LEARNED = quantization.QConfig(
    activation=_LearnableFakeQuantize.with_args(observer=quantization.MovingAverageMinMaxObserver),
    weight=quantization.default_weight_fake_quant,
)


@pytest.mark.parametrize(
    "config", [quantization.get_default_qat_qconfig("x86"), LEARNED], ids=["observed", "learned"]
)
def test_trained_scales_are_kept(config):
    network = nn.Sequential(
        quantization.QuantStub(),
        *[nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()],
        *[nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 5)],
    )
    quantization.fuse_modules_qat(network, ["1", "2", "3"], inplace=True)
    network.qconfig = config
    quantization.prepare_qat(network, inplace=True)
    x = torch.randn(4, 3, 6, 6)
    network(x)
    for module in network.modules():
        if isinstance(module, _LearnableFakeQuantize):
            module.enable_param_learning()
        elif isinstance(module, quantization.FakeQuantize):
            module.disable_observer()
    network(x).square().mean().backward()
    torch.optim.SGD(network.parameters(), 1e-3).step()

    model = kiln.compile(network.eval(), (x,), shapes={"input": ("batch", 3, 6, 6)})
    step = network[-1].activation_post_process.scale.item()
    with torch.no_grad():
        steps = ((model(x) - network(x)) / step).abs()
    assert steps.max() < 1.01
    assert steps.mean() < 0.2
    assert (count(model, "quantized_conv"), count(model, "quantized_matmul")) == (1, 1)


def test_operators():
    ops = torch.ops.quantized_decomposed

    def function(x, scales, zeros):
        levels = ops.quantize_per_tensor(x, 0.03125, 3, 0, 127, torch.uint8)
        channels = ops.quantize_per_channel(x, scales, zeros, 1, -128, 127, torch.int8)
        return (
            ops.dequantize_per_tensor(levels, 0.03125, 3, 0, 127, torch.uint8),
            ops.dequantize_per_channel(channels, scales, zeros, 1, -128, 127, torch.int8),
            torch.fake_quantize_per_tensor_affine(x, 0.25, -1, -8, 7),
            torch.fake_quantize_per_tensor_affine(x, scales[0], zeros[0], 0, 255),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -127, 127),
        )

    check(function, torch.randn(9, 3), 2.0 ** -torch.arange(4, 7), torch.tensor([9, -3, 0]).int())


def test_modules_are_calibrated_on_tensors():
    network = nn.Sequential(nn.Linear(40, 30), nn.ReLU(), nn.Linear(30, 7))
    batches = torch.randn(9, 5, 40)
    samples = ({"input": batch} for batch in batches)
    model = kiln.compile(network, (batches[0],), quantize="int8", calibration=samples)
    assert [layer.weights for layer in model.quantization] == [1200, 210]
    with torch.no_grad():
        assert 0 < get_error(model(batches[0]), network(batches[0])) < 0.03


@torch.no_grad()
def test_the_backend_quantises_and_follows_the_weights():
    layer, x = nn.Linear(64, 20), torch.randn(3, 64)
    compiled = torch.compile(layer, backend="kiln", options={"quantize": "w4", "strict": True})
    for _ in range(2):
        assert 0.02 < get_error(compiled(x), layer(x)) < 0.12
        layer.weight.copy_(torch.randn(20, 64))
    options = {"quantize": "int8", "calibration": [{"input": x}]}
    with pytest.raises(kiln.Error, match=r"calibration needs kiln\.compile"):
        torch.compile(lambda x: layer(x), backend="kiln", options=options)(x)


def write_through(array):
    """The array is older than the first call, so PyTorch sees nothing of the write."""
    return lambda values: array.__setitem__(..., values.numpy())


WRITERS = {
    "load": lambda layer: lambda new: layer.load_state_dict({"weight": new}, strict=False),
    "data": lambda layer: lambda new: layer.weight.data.copy_(new),
    "numpy": lambda layer: write_through(layer.weight.detach().numpy()),
    "dlpack": lambda layer: write_through(np.from_dlpack(layer.weight.detach())),
    "dlpack-frozen": lambda layer: write_through(
        np.from_dlpack(layer.weight.requires_grad_(False))
    ),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("writer", WRITERS)
def test_every_write_to_the_weights_is_seen(mode, writer):
    with mode():
        layer, ternary, x = nn.Linear(64, 8), BitLinear(64, 8).eval(), torch.randn(3, 64)
        ternary.weight = layer.weight  # Neither reader may use up the other's notice.
        compiled = torch.compile(layer, backend="kiln", options={"quantize": "w8", "strict": True})
        write = WRITERS[writer](layer)
        for _ in range(2):
            write(torch.randn(8, 64))
            assert get_error(compiled(x), layer(x)) < 0.02
            torch.testing.assert_close(ternary(x), copy.deepcopy(ternary).train()(x))


@pytest.mark.parametrize("origin", ["new", "loaded", "mapped"])
@torch.inference_mode()
def test_unchanged_weights_are_not_read_again(origin, tmp_path, monkeypatch):
    layer, x = BitLinear(64, 8).eval(), torch.randn(3, 64)
    if origin != "new":
        torch.save(layer.state_dict(), path := tmp_path / "layer.pt")
        layer.load_state_dict(torch.load(path, mmap=origin == "mapped"), assign=True)
    linear = nn.Linear(64, 8)
    linear.weight, linear.bias = layer.weight, layer.bias
    compiled = torch.compile(linear, backend="kiln", options={"quantize": "w8", "strict": True})
    expected, kernel = (compiled(x), layer(x)), layer._get_kernel()
    layer.weight.mul_(1)
    assert layer._get_kernel() is kernel
    with monkeypatch.context() as patch:
        patch.delattr(kiln._compiler, "hash")
        torch.testing.assert_close((compiled(x), layer(x)), expected)
    layer.weight.data.neg_()
    torch.testing.assert_close(layer(x), 2 * layer.bias - expected[1])


def test_bitlinear_passes_gradients_straight_through():
    layer, x = BitLinear(20, 6), torch.randn(4, 20, requires_grad=True)
    layer(x).sum().backward()
    levels, scale = layer.ternary_weight()
    assert set(levels.unique().tolist()) == {-1, 0, 1}
    torch.testing.assert_close(x.grad, (levels * scale).sum(0).expand(4, 20))
    torch.testing.assert_close(layer.weight.grad, x.sum(0).expand(6, 20), atol=0.04, rtol=0)


@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_bitlinear_evaluates_as_it_trains(bias):
    layer, x = BitLinear(70, 9, bias).eval(), torch.randn(2, 3, 70)
    for _ in range(2):
        layer.weight.normal_()
        expected = copy.deepcopy(layer).train()(x)
        torch.testing.assert_close(layer(x), expected)
        assert count(layer._get_kernel(), "quantized_matmul") == 1
    torch.testing.assert_close(layer(x[0, 0]), expected[0, 0])
    model = kiln.compile(layer, (x,))
    torch.testing.assert_close(model(x), expected)
    assert count(model, "quantized_matmul") == 1


def test_the_layers_are_imported_at_their_first_use():
    script = "import sys, kiln; print('torch' in sys.modules, kiln.nn.BitLinear.__name__)"
    assert run_python("-c", script).split() == ["False", "BitLinear"]
    assert not hasattr(kiln, "layers")


def test_bitlinear_example():
    output = run_python("-m", "examples.bitlinear", "--width=128", "--steps=150", "--samples=1600")
    rows = {name: figures for name, *figures in map(str.split, output.splitlines()[1:])}
    assert list(rows) == ["f32", "f16", "int8", "BitLinear"]
    assert all(float(accuracy.rstrip("%")) > 70 for accuracy, _, _ in rows.values())
    assert int(rows["BitLinear"][1]) < int(rows["f16"][1]) < int(rows["f32"][1])


def test_pruning_spares_tables_and_the_original():
    network = nn.Sequential(nn.Embedding(8, 16), nn.Linear(16, 16), nn.Linear(16, 8))
    network[2].weight = network[0].weight
    pruned = kiln.prune(network, "2:4")
    assert [int(layer.weight.count_nonzero()) for layer in pruned] == [128, 128, 128]
    assert network[1].weight.all()

"""`torch.fft`, `stft` and complex tensors, against eager PyTorch."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import fft, nn
from torch.nn import functional
from torch_support import ROUTES, assert_same, build, check

import kiln

routes = pytest.mark.parametrize("route", ROUTES)
# An element of a transform may be far smaller than the terms that it sums.
SUMS = {"rtol": 1e-5, "atol": 3e-5}
INF, NAN = float("inf"), float("nan")


def numbers(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


@routes
def test_transforms(route):
    def function(x, z):
        return {
            "fft": fft.fft(z, 70, dim=1, norm="ortho"),
            "ifft": fft.ifft(x, norm="forward"),
            "rfft": fft.rfft(x.long(), 5, dim=0),
            "irfft": fft.irfft(z, 7),
            "hfft": fft.hfft(z),
            "ihfft2": fft.ihfft2(x),
            "irfftn": fft.irfftn(fft.rfftn(x, s=(4, 9), dim=(2, 0)), s=(4, 9), dim=(2, 0)),
            "ifft2": fft.ifft2(z.to(torch.complex128)),
            "shift": fft.ifftshift(fft.fftshift(z, 2), 1),
            "frequencies": (fft.fftfreq(5, 0.1), fft.rfftfreq(8, dtype=torch.float64)),
        }

    check(function, torch.randn(2, 3, 8), numbers(2, 3, 5), route=route, **SUMS)


@routes
def test_windows(route):
    def function(x):
        return [
            x * torch.hann_window(9),
            x * torch.hamming_window(9, False, 0.6, 0.4),
            x * torch.blackman_window(9, dtype=torch.float64),
            x * torch.bartlett_window(1),
            x * torch.kaiser_window(9, True, 5.0),
        ]

    check(function, torch.randn(9), route=route)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(72))
        self.gains = nn.Parameter(numbers(41, 1))

    def forward(self, x):
        spectrum = torch.stft(x, 80, 16, 72, self.window, return_complex=True)
        cleaned = torch.polar(spectrum.abs().sqrt(), spectrum.angle()) * self.gains
        return spectrum, torch.istft(cleaned, 80, 16, 72, self.window)


@pytest.mark.parametrize(
    ("route", "options"),
    [
        ("torch.compile", {"dynamic": True}),
        ("kiln.compile", {"shapes": {"x": ["batch", "n"]}}),
        (
            "kiln.compile",
            {"shapes": {"x": ["batch", "n"]}, "target": "sm_80", "device": "emulator"},
        ),
    ],
)
@torch.no_grad()
def test_stft_and_back_at_any_length(route, options):
    module = Denoiser()
    model = build(route, module, (torch.randn(2, 300),), **options)
    for x in (torch.randn(2, 300), torch.randn(3, 171)):
        assert_same(model(x), module(x), **SUMS)


@routes
def test_istft_needs_windows_that_cover_the_signal(route):
    def function(z, window):
        return torch.istft(z, 8, 8, window=window, center=False, normalized=True)

    z = numbers(5, 3)
    model = build(route, function, (z, torch.ones(8)))
    assert_same(model(z, torch.ones(8)), function(z, torch.ones(8)))
    with pytest.raises(kiln.Error, match="the windows add up to 0"):
        model(z, torch.hann_window(8))


@pytest.mark.filterwarnings("ignore:The length of signal")
def test_istft_of_an_odd_size_to_a_given_length():
    window = torch.hamming_window(15)

    def function(z):
        return [torch.istft(z, 15, 4, window=window, length=length) for length in (None, 30)]

    model = kiln.compile(function, numbers(2, 8, 5), shapes={"z": (2, 8, "frames")})
    for z in (numbers(2, 8, 2), numbers(2, 8, 20)):
        assert_same(model(z), function(z), **SUMS)


def test_a_complex_input_by_dlpack():
    z = numbers(3)
    foreign = SimpleNamespace(__dlpack__=z.__dlpack__, __dlpack_device__=z.__dlpack_device__)
    assert_same(torch.from_dlpack(kiln.compile(lambda z: z * 1j, z)(foreign)), z * 1j)


def test_a_transform_of_dynamic_length():
    def function(x):
        return fft.rfft(x).abs()

    model = build("kiln.compile", function, (torch.randn(2, 10),), shapes={"x0": [2, "n"]})
    for x in (torch.randn(2, 96), torch.randn(2, 37)):
        assert_same(model(x), function(x), **SUMS)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        angles = torch.outer(torch.arange(32.0), 100 ** -torch.linspace(0, 1, 8))
        self.register_buffer("freqs_cis", torch.polar(torch.ones_like(angles), angles))

    def forward(self, x):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        turns = self.freqs_cis[: x.shape[1]].view(1, x.shape[1], 1, -1)
        return torch.view_as_real(pairs * turns).flatten(3).type_as(x)


@routes
def test_rotary_embeddings(route):
    module, x = Rotary(), torch.randn(2, 5, 3, 16).bfloat16()
    options = {"shapes": {"x": [2, "n", 3, 16]}} if route == "kiln.compile" else {"dynamic": True}
    model = build(route, module, (x,), **options)
    for given in (x, torch.randn(2, 9, 3, 16).bfloat16()):
        assert_same(model(given), module(given))


@routes
def test_arithmetic(route):
    def function(z, w, x):
        return {
            "sums": (z + w, torch.sub(x, z, alpha=2j), 1 - z, x + 1j, -z),
            "products": (z * w.conj(), x * z, x * 2j, z / w, z / x, 3 / z),
            "powers": (z**2, z**-1, z**0, z**0.5, z**1.7, z**w, 2**z),
            "functions": (z.exp(), z.log(), z.rsqrt(), z.sin(), z.cos(), z.sgn()),
            "parts": (z.real, z.conj().imag, torch.complex(x, x[0]), z.abs(), z.angle()),
            "tests": (z == w, z != z.real, z.isfinite()),
            "totals": (z.sum(), z.mean(1), z.cumsum(0), torch.linalg.vector_norm(z)),
            "matrices": (z @ w.mH, functional.linear(z, w, w[:, 0]), torch.vdot(z[0], w[0])),
            "casts": (x.to(torch.complex128), z.to(torch.complex128), z.bool()),
        }

    check(function, numbers(3, 4), numbers(3, 4), torch.randn(3, 4), route=route, **SUMS)


@routes
def test_moving_elements(route):
    def function(z, x, indices):
        changed = z.clone()
        changed[:, 1] = 2j
        changed[indices] = z[:2] * 3
        changed.real.mul_(x)
        return {
            "changed": changed,
            "views": (z.T.reshape(-1)[1::2] + 0, z[1, 2] * 2, z[:0] * 2, z.split(3, 1)[1] * 2),
            "copies": (torch.cat([z, x]), torch.stack([z, z], -1), z.flip(0), z.repeat(2, 1)),
            "picked": (z[indices], z.tril(), torch.where(x > 0, z, x), z.roll(1, 1)),
            "padded": (functional.pad(z, (1, 2), value=1.5), functional.pad(z, (2, 1), "reflect")),
            "new": (torch.full_like(z, 1 - 2j), torch.zeros(2, dtype=z.dtype), torch.tensor([1j])),
        }

    check(function, numbers(3, 4), torch.randn(3, 4), torch.tensor([2, 0]), route=route)


def test_extreme_values():
    def function(z, w):
        return z.abs(), z.angle(), z.sqrt(), z.log(), (z / w)[:6], z[:2].exp()

    z = torch.tensor([0, complex(-INF, 0), 3e30 + 4e30j, 3e-30j, complex(-4, -0.0), 1, NAN])
    w = torch.tensor([1j, 2 + 1j, 1e30 - 2e30j, 1e-30, -4, 0, 1])
    check(function, z, w, rtol=1e-6, atol=0)


def test_inputs_and_results_are_pairs_in_the_artifact(tmp_path):
    z = numbers(3, 4)
    model = build("kiln.compile", lambda z: z * 1j, (z,))
    assert_same(model(z.T.conj().contiguous().mH.conj()), z.conj() * 1j)
    np.testing.assert_array_equal(model(z.numpy()), z.numpy() * 1j, strict=True)
    with pytest.raises(kiln.Error, match="input 'x0' must be a complex tensor"):
        model(torch.view_as_real(z))
    model.save(tmp_path / "turn.kiln")
    loaded = kiln.load(tmp_path / "turn.kiln")
    assert_same(loaded(torch.view_as_real(z)), torch.view_as_real(z * 1j))


def test_a_conjugate_view_as_an_array():
    z = numbers(3)
    model = build("kiln.compile", torch.conj, (z,))
    np.testing.assert_array_equal(model(z.numpy()), z.numpy().conj(), strict=True)


def test_complex_state():
    class Oscillator(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("phase", torch.ones(3, dtype=torch.complex64))

        def forward(self, turn):
            return self.phase.mul_(turn).imag + 0

    module, turn = Oscillator(), numbers(3)
    model = kiln.compile(module, (turn,))
    for _ in range(3):
        assert_same(model(turn), module(turn))


def test_other_operators_are_refused():
    with pytest.raises(kiln.Error, match=r"1 of \d nodes.*\n.*aten.tanh: complex tensors are not"):
        build("kiln.compile", lambda z: z.tanh().abs(), (numbers(3),))

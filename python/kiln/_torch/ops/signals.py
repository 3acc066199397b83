"""Fourier transforms, the overlap-add of `istft`, windows and frequencies."""

from collections.abc import Sequence
from typing import Any

import torch

from kiln._torch.builder import Tensor
from kiln._torch.complexes import Complex, from_pairs, permute
from kiln._torch.lowering import Context, lowers, lowers_complex
from kiln._torch.overrides import OVERRIDES
from kiln._torch.types import (
    Size,
    TensorType,
    UnsupportedError,
    compute_dtype,
    expression,
    replace,
)

aten = torch.ops.aten


def _to_last(rank: int, axis: int) -> tuple[list[int], list[int]]:
    """The order of axes that moves `axis` to the end, and the one that moves it back."""
    order = [*replace(range(rank), axis), axis]
    return order, [*map(order.index, range(rank))]


def _signals(g: Context, x: Tensor | Complex, dim: int) -> tuple[Tensor, Tensor | None, list[int]]:
    """The parts of `x`, widened and with `dim` last, and the order that moves it back."""
    parts = [x.real, x.imag] if isinstance(x, Complex) else [x]
    there, back = _to_last(parts[0].rank, parts[0].axis(dim))
    real, *imag = (g.transpose(part, there).to(compute_dtype(part.dtype)) for part in parts)
    return real, imag[0] if imag else None, back


def _transform(
    g: Context, x: Any, dim: int, normalization: int, inverse: bool, onesided: bool = False
) -> Any:
    """A `normalization` of 1 divides by the root of the length, and one of 2 by the length."""
    real, imag, back = _signals(g, x, dim)
    *batch, length = real.shape
    type = TensorType((*batch, length // 2 + 1 if onesided else length, 2), real.dtype)
    attributes = {"inverse": inverse, "onesided": onesided, "norm": normalization / 2}
    (pairs,) = g.op("composite.dft", [length, real, imag], [type], **attributes)
    return permute(g, from_pairs(g, pairs), back)


@lowers_complex("_fft_c2c")
def _complex_to_complex(
    g: Context, z: Complex, dims: Sequence[int], normalization: int, forward: bool
) -> Complex:
    for dim in dims:
        z = _transform(g, z, dim, normalization, not forward)
    return z


@lowers_complex("_fft_r2c")
def _real_to_complex(
    g: Context, x: Tensor, dims: Sequence[int], normalization: int, onesided: bool
) -> Complex:
    z = _transform(g, x, dims[-1], normalization, False, onesided)
    return _complex_to_complex(g, z, dims[:-1], normalization, True)


@lowers_complex("_fft_c2r")
def _complex_to_real(
    g: Context, z: Complex, dims: Sequence[int], normalization: int, length: Size
) -> Tensor:
    z = _complex_to_complex(g, z, dims[:-1], normalization, False)
    real, imag, back = _signals(g, z, dims[-1])
    type = TensorType((*real.shape[:-1], length), real.dtype)
    (x,) = g.op("composite.inverse_real_dft", [length, real, imag], [type], norm=normalization / 2)
    return g.transpose(x, back)


# The inverse of stft


@lowers("unfold_backward")
def _overlap_add(
    g: Context, frames: Tensor, shape: Sequence[Size], dim: int, length: Size, step: Size
) -> Tensor:
    if not frames.is_float:
        raise UnsupportedError(f"frames of {frames.dtype} are not supported; cast them to floats")
    if not shape:
        return g.reduce("sum", frames, range(frames.rank))
    if frames.count == 0:
        return g.full(g.result.shape, 0, frames.dtype)
    there, back = _to_last(len(shape), dim % len(shape))
    frames = g.transpose(frames, [*there, len(shape)])
    *batch, count, _ = frames.shape
    covered = expression((count - 1) * step + length)
    type = TensorType((*batch, covered), frames.dtype)
    (total,) = g.op("composite.overlap_add", [step, frames], [type])
    rest = expression(shape[dim] - covered)
    return g.transpose(g.pad(total, [0] * total.rank, [*[0] * len(batch), rest], 0), back)


def _istft(
    spectrum: torch.Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: torch.Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Any:
    """PyTorch's decomposition fails for an odd `n_fft`, branches on the number of frames, and
    lacks eager's check that the windows cover every sample."""
    step = n_fft // 4 if hop_length is None else hop_length
    width = n_fft if win_length is None else win_length
    is_spectrum = spectrum.is_complex() and spectrum.dim() in (2, 3)
    torch._check(is_spectrum, lambda: "istft needs a complex tensor of 2 or 3 dimensions")
    torch._check(spectrum.numel() > 0, lambda: "istft needs at least one frame")
    *batch, bins, count = spectrum.shape
    onesided = bins != n_fft if onesided is None else onesided
    needed = n_fft // 2 + 1 if onesided else n_fft
    torch._check(bins == needed, lambda: f"istft needs {needed} frequencies, not {bins}")
    torch._check(0 < step <= width <= n_fft, lambda: "istft needs 0 < hop <= win_length <= n_fft")
    window = spectrum.real.new_ones(width) if window is None else window
    torch._check(window.shape == (width,), lambda: f"istft needs a window of {width} samples")
    is_possible = not onesided if return_complex else not window.is_complex()
    torch._check(is_possible, lambda: "return_complex does not suit this spectrum or window")

    inverse = torch.fft.ifft if return_complex else torch.fft.irfft
    frames = inverse(spectrum.mT, n_fft, norm="ortho" if normalized else None)
    margin, covered = n_fft - width, n_fft + step * (count - 1)
    window = aten.constant_pad_nd(window, (margin // 2, margin - margin // 2))
    start = n_fft // 2 if center else 0

    def overlap(frames: torch.Tensor, batch: Sequence[Any], filler: int) -> Any:
        total = aten.unfold_backward(frames, [*batch, covered], len(batch), n_fft, step)
        if length is None:
            return total.narrow(-1, start, covered - 2 * start)
        return aten.constant_pad_nd(total, (0, length), filler).narrow(-1, start, length)

    envelope = overlap((window * window).expand(count, n_fft), [], 1)
    is_covered = (envelope.abs() >= 1e-11).all()
    aten._assert_async.msg(is_covered, "istft: the windows add up to 0 at some sample")
    return overlap(frames * window, batch, 0) / envelope


OVERRIDES[aten.istft.default] = _istft


# Tables


def _tabulate(g: Context, *arguments: Any) -> Tensor:
    """The operator takes only plain numbers, so its result is one more weight."""
    try:
        return g.weight(g.node.target(*arguments, dtype=g.result.dtype, device="cpu"))
    except RuntimeError as error:
        raise UnsupportedError(str(error).partition("\n")[0]) from None


lowers(
    *(
        f"{name}_window{overload}"
        for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")
        for overload in ("", ".periodic")
    ),
    "hamming_window.periodic_alpha",
    "hamming_window.periodic_alpha_beta",
    "kaiser_window.beta",
    "fft_fftfreq",
    "fft_rfftfreq",
)(_tabulate)

"""`grid_sample` in simpler operators.

For a pixel outside the image, PyTorch's own decomposition reads the first one with a weight of 0.
A NaN or an infinity there then reaches every output that looks outside.
"""

import torch
from torch import Tensor
from torch._decomp.decompositions import _upsample_get_cubic_coefficients

from kiln._torch.types import Size, compute_dtype

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def sample_grid(
    image: Tensor, grid: Tensor, mode: int = 0, padding: int = 0, align_corners: bool = False
) -> Tensor:
    batch, channels, height, width = image.shape
    fits = grid.dim() == 4 and grid.shape[0] == batch and grid.shape[3] == 2
    torch._check(fits, lambda: "the grid must have the shape [batch, height, width, 2]")
    torch._check(grid.dtype == image.dtype, lambda: "the grid must have the image's element type")
    torch._check(height * width > 0, lambda: "the image must not be empty")
    dtype = compute_dtype(image.dtype)
    columns, rows = (
        _find_taps(grid[:, None, :, :, axis].to(dtype), extent, mode, padding, align_corners)
        for axis, extent in enumerate((width, height))
    )
    n = torch.arange(batch, device=image.device).view(-1, 1, 1, 1)
    c = torch.arange(channels, device=image.device).view(1, -1, 1, 1)
    terms = []
    for y, y_weight in rows:
        for x, x_weight in columns:
            is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
            place = (torch.where(is_inside, index, 0).long() for index in (y, x))
            pixel = image[n, c, *place].to(dtype)
            terms.append(torch.where(is_inside, pixel, 0) * (y_weight * x_weight))
    return sum(terms[1:], terms[0]).to(image.dtype)


def _find_taps(
    position: Tensor, extent: Size, mode: int, padding: int, align_corners: bool
) -> list[tuple[Tensor, Tensor | int]]:
    """The pixels that are read along one axis, each with its weight."""
    x = position * ((extent - int(align_corners)) / 2) + (extent - 1) / 2
    if mode == _BICUBIC:
        first = x.floor()
        weights = enumerate(_upsample_get_cubic_coefficients(x - first), start=-1)
        return [(_pad(first + i, extent, padding, align_corners), w) for i, w in weights]
    x = _pad(x, extent, padding, align_corners)
    if mode == _NEAREST:
        return [(x.round(), 1)]
    first = x.floor()
    return [(first, first + 1 - x), (first + 1, x - first)]


def _pad(x: Tensor, extent: Size, padding: int, align_corners: bool) -> Tensor:
    if padding == _REFLECTION:
        low, span = (0, torch.sym_max(extent - 1, 1)) if align_corners else (-0.5, extent)
        turn = (x - low).abs().fmod(2 * span)
        x = torch.minimum(turn, 2 * span - turn) + low
    return x if padding == _ZEROS else x.clamp(0, extent - 1)

"""A product of batches of matrices, as a loop over them in private memory."""

import math
from collections.abc import Callable

from kiln._jit import flow, layout
from kiln._jit.affine import Affine
from kiln._jit.emitter import Buffer, block, compute, current
from kiln._jit.tensor import get_row_axes, tensor

Multiply = Callable[[tensor, tensor, tensor | None], tensor]


def _locate(batch: tensor, counter: str) -> tuple[Affine, tensor]:
    matrix = tensor("", batch.dtype, batch.shape[-2:], 1)
    first = compute("muli", counter, matrix.numel)
    return Affine(first, layout.get_dense_strides(matrix.shape)), matrix


def multiply(dot: Multiply, lhs: tensor, rhs: tensor, sums: tensor | None) -> tensor:
    shape = (*lhs.shape[:-1], rhs.shape[-1])
    if sums is not None and sums.shape != shape:
        raise ValueError(f"the product of {lhs} and {rhs} cannot be added to {sums}")
    spilled = [None if x is None else (layout.spill(x), x) for x in (lhs, rhs, sums)]

    def read(buffer: Buffer, batch: tensor, counter: str) -> tensor:
        return layout.read(buffer, *_locate(batch, counter))

    def multiply_at(counter: str) -> tensor:
        return dot(*(pair and read(*pair, counter) for pair in spilled))  # type: ignore[arg-type]

    # A trial, to learn the type.
    with block():
        result = tensor("", multiply_at("%unused").dtype, shape, get_row_axes(shape))
    products = layout.allocate(result)

    def step(counter: str, _: flow.Variables) -> flow.Variables:
        product = multiply_at(counter)
        view = layout.create_view(products, _locate(result, counter)[0], product.shape, 1)
        current().add(f"tile.store {product.name}, {view}[0, 0] : {product.mlir}")
        return {}

    flow.loop((0, math.prod(shape[:-2]), 1), {}, step)
    return layout.read(products, Affine(0, layout.get_dense_strides(shape)), result)

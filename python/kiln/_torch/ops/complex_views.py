"""Makes complex tensors, takes them apart, and moves or sums their elements."""

from collections.abc import Container
from functools import partial
from typing import Any

from kiln._torch.builder import Tensor
from kiln._torch.complexes import Complex, from_pairs, to_pairs
from kiln._torch.lowering import LOWERINGS, Context, lowers, lowers_complex


def get_part(g: Context, value: Any, name: str) -> Any:
    """The `real` or `imag` part of a tensor or a number, or of each in a list."""
    if isinstance(value, list):
        return [get_part(g, item, name) for item in value]
    if isinstance(value, Complex | complex):
        return getattr(value, name)
    if name == "real":
        return value
    return g.full(value.shape, 0, value.dtype) if isinstance(value, Tensor) else 0


def _by_parts(data: Container[int], g: Context, *arguments: Any) -> Any:
    """Lowers the operator as a real one, once for each part of the arguments at `data`."""

    def lower(name: str) -> Any:
        parts = (get_part(g, x, name) if i in data else x for i, x in enumerate(arguments))
        return LOWERINGS[g.node.target](g, *parts)

    real, imag, first = lower("real"), lower("imag"), arguments[0]
    if isinstance(real, list):
        return list(map(Complex, real, imag))
    is_same = isinstance(first, Complex) and real is first.real and imag is first.imag
    return first if is_same else Complex(real, imag)


# The operators that are linear in some of their arguments, by the positions of those.
_LINEAR = {
    (): "empty.memory_format empty_strided empty_permuted empty_like new_empty_strided",
    (0,): """
        alias detach clone lift_fresh_copy lift_fresh prims::view_of view _unsafe_view reshape
        unsqueeze squeeze squeeze.dim squeeze.dims expand prims::broadcast_in_dim permute
        slice.Tensor select.int split_with_sizes unfold unfold_backward diagonal flip cat repeat
        embedding index_select gather masked_select index.Tensor _unsafe_index.Tensor
        scalar_tensor _to_copy prims::convert_element_type neg _neg_view
        sum sum.dim_IntList mean mean.dim cumsum
    """,
    (1,): "full full_like fill.Scalar fill.Tensor",
    (0, 1): "copy slice_scatter select_scatter diagonal_scatter",
    (0, 2): "constant_pad_nd index_put _unsafe_index_put",
    (1, 2): "where.self",
    (0, 3): "scatter.src scatter.value scatter_add",
}
for _data, _names in _LINEAR.items():
    lowers_complex(*_names.split())(partial(_by_parts, _data))

lowers_complex("view_as_complex")(from_pairs)
lowers_complex("view_as_real")(to_pairs)


@lowers_complex("_conj", "_conj_physical", "conj_physical")
def _conjugate(g: Context, z: Complex) -> Complex:
    """A value here has its numbers as they read, so PyTorch's lazy conjugate is a plain one."""
    return Complex(z.real, -z.imag)


@lowers("_neg_view")
def _negate(g: Context, x: Tensor) -> Tensor:
    return -x


@lowers_complex("_assert_tensor_metadata")
def _hold_by_construction(g: Context, *_: object) -> None:
    pass

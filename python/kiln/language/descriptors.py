"""Blocks of a strided array: tensor descriptors and block pointers.

Both are pointers and masks underneath, from which the strides and bounds are found again.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kiln._jit import layout, memory, types
from kiln._jit.tensor import pointer, tensor
from kiln.language import core, shapes


class tensor_descriptor(NamedTuple):
    """What lies outside `shape` reads as `padding`, and is not written."""

    base: Any
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    block_shape: tuple[int, ...]
    padding: str = "zero"

    @property
    def dtype(self) -> types.dtype:
        element: types.dtype = self.base.dtype.element_ty
        return element

    def find(self, offsets: Sequence[Any], checked: Iterable[int]) -> tuple[Any, Any]:
        """The pointers of a block, and a mask along the `checked` axes."""
        rank = len(self.block_shape)
        if not len(offsets) == len(self.shape) == len(self.strides) == rank:
            raise ValueError(
                f"a block of {list(self.block_shape)} needs {rank} offsets, sizes and strides"
            )
        address, mask = self.base, None
        for axis, size in enumerate(self.block_shape):
            steps = shapes.expand_dims(core.arange(0, size), [i for i in range(rank) if i != axis])
            place = steps.to(types.int64) + offsets[axis]
            address = address + place * self.strides[axis]
            if axis in checked:
                # One element along an axis is a scalar's business.
                within = core.cast(offsets[axis], types.int64) if size == 1 else place
                is_inside = (within >= 0) & (within < self.shape[axis])
                mask = is_inside if mask is None else mask & is_inside
        return address, mask

    def load(self, offsets: Sequence[Any], latency: Any = None) -> tensor:
        address, mask = self.find(offsets, range(len(offsets)))
        return memory.load(address, mask, float("nan") if self.padding == "nan" else None)

    def store(self, offsets: Sequence[Any], value: Any) -> None:
        address, mask = self.find(offsets, range(len(offsets)))
        memory.store(address, value, mask)

    def _find_rows(self, rows: Any, column: Any) -> tuple[Any, Any]:
        address, mask = self.find((0, column), [1])
        rows = rows.to(types.int64)[:, None]
        return address + rows * self.strides[0], mask & (rows >= 0) & (rows < self.shape[0])

    def gather(self, rows: Any, column: Any) -> tensor:
        """A block of one row from each of `rows`."""
        return memory.load(*self._find_rows(rows, column), None)

    def scatter(self, value: Any, rows: Any, column: Any) -> None:
        address, mask = self._find_rows(rows, column)
        memory.store(address, value, mask)


def _define_atomic(name: str) -> None:
    def atomic(self: tensor_descriptor, offsets: Sequence[Any], value: Any) -> None:
        address, mask = self.find(offsets, range(len(offsets)))
        getattr(core, name)(address, value, mask)

    setattr(tensor_descriptor, name, atomic)


for _kind in ("add", "min", "max", "and", "or", "xor"):
    _define_atomic(f"atomic_{_kind}")


def make_tensor_descriptor(
    base: Any,
    shape: Sequence[Any],
    strides: Sequence[Any],
    block_shape: Sequence[int],
    padding_option: str = "zero",
) -> tensor_descriptor:
    if not isinstance(base, pointer) or base.shape:
        raise TypeError(f"a block needs one pointer as its base, not {base!r}")
    sizes = layout.check_shape(block_shape)
    return tensor_descriptor(base, tuple(shape), tuple(strides), sizes, padding_option)


load_tensor_descriptor = tensor_descriptor.load
store_tensor_descriptor = tensor_descriptor.store


@dataclass
class TensorDescriptor:
    """A descriptor that the caller makes, and passes as an argument."""

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    padding: str = "zero"

    def __getattr__(self, name: str) -> Any:
        if name not in ("dtype", "device", "is_cuda"):
            raise AttributeError(f"a TensorDescriptor has no attribute '{name}'")
        return getattr(self.base, name)

    @staticmethod
    def from_tensor(
        tensor: Any, block_shape: Sequence[int], padding: str = "zero"
    ) -> "TensorDescriptor":
        return TensorDescriptor(tensor, tensor.shape, tensor.stride(), block_shape, padding)

    def as_kernel_argument(self) -> tensor_descriptor:
        sizes: Any = types.constexpr(tuple(self.block_shape))
        return tensor_descriptor(
            self.base, tuple(self.shape), tuple(self.strides), sizes, self.padding
        )


class block_pointer(NamedTuple):
    array: tensor_descriptor
    offsets: tuple[Any, ...]

    @property
    def dtype(self) -> types.dtype:
        return types.pointer_type(self.array.dtype)

    @property
    def type(self) -> types.dtype:
        return self.dtype

    def locate(self, checked: Any) -> tuple[Any, Any]:
        return self.array.find(
            self.offsets, checked if isinstance(checked, tuple | list) else [checked]
        )

    def advance(self, offsets: Sequence[Any]) -> "block_pointer":
        moved = (old + step for old, step in zip(self.offsets, offsets, strict=True))
        return self._replace(offsets=tuple(moved))


def make_block_ptr(
    base: Any,
    shape: Sequence[Any],
    strides: Sequence[Any],
    offsets: Sequence[Any],
    block_shape: Sequence[int],
    order: Sequence[int],
) -> block_pointer:
    places = tuple(core.cast(offset, types.int64) for offset in offsets)
    return block_pointer(make_tensor_descriptor(base, shape, strides, block_shape), places)


def advance(base: block_pointer, offsets: Sequence[Any]) -> block_pointer:
    return base.advance(offsets)

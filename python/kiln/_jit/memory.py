"""Loads, stores and atomics, and the checks that keep them within their tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from kiln._jit import arithmetic, checks, layout, pointers, types
from kiln._jit.affine import Affine, Bounds
from kiln._jit.emitter import (
    Buffer,
    Check,
    Index,
    block,
    both,
    compare,
    compute,
    current,
    emit,
    emit_many,
    region,
    spell,
)
from kiln._jit.reduction import permute, reduce_all
from kiln._jit.tensor import create_constant, from_index, pointer, tensor, to_index, to_tensor


def _get_buffer(address: Any) -> Buffer:
    if not isinstance(address, pointer):
        raise TypeError(f"expected a pointer, not {address!r}")
    return address.argument.buffer


@dataclass
class _Access:
    """Pointers and a mask of one shape, which is that of a tile even for a scalar."""

    address: pointer
    offsets: tensor
    mask: tensor | None
    verb: str

    @staticmethod
    def of(address: Any, mask: Any, values: list[tensor], verb: str) -> "_Access":
        buffer = _get_buffer(address)
        masks = [] if types.unwrap(mask) is None else [arithmetic.convert(mask, types.int1)]
        shape, row_axes = layout.join_shapes(address.offsets, *masks, *values)
        if verb != "reads" and shape != address.shape:
            raise ValueError(f"{address} cannot take values and a mask of {list(shape)}")
        if verb != "reads":
            buffer.mark_written()
        offsets, *masks = (
            layout.broadcast_to(value, shape or (1,), row_axes)
            for value in (address.offsets, *masks)
        )
        return _Access(address, offsets, masks[0] if masks else None, verb)

    def fit(self, value: tensor) -> tensor:
        return layout.broadcast_to(value, self.offsets.shape, self.offsets.row_axes)

    def is_by_columns(self) -> bool:
        """Whether it is a matrix whose columns are contiguous, and best read along them."""
        strides = self.offsets.affine.strides if self.offsets.affine else ()
        return len(strides) == 2 and strides[0] == 1 and strides[1] not in (0, 1)

    def transpose(self) -> "_Access":
        mask = None if self.mask is None else permute(self.mask, [1, 0])
        return _Access(self.address, permute(self.offsets, [1, 0]), mask, self.verb)

    @property
    def tile_type(self) -> str:
        return self.offsets.mlir_of(self.address.argument.buffer.dtype)

    def fail(self, offset: tensor) -> None:
        argument = self.address.argument
        place, buffer = current().place, argument.buffer
        if argument.number < 0:
            return checks.stop(Check(place, f"the kernel {self.verb} memory at a null address"))
        if buffer.owner:
            last_byte = (offset + 1) * buffer.dtype.itemsize - 1
            offset = last_byte >> (buffer.owner.dtype.itemsize.bit_length() - 1)
        return checks.stop(Check(place, f"{self.verb} '{argument.name}'", argument.number), offset)

    def get_offsets(self) -> tensor:
        """From the argument's start."""
        return arithmetic.binary("add", self.address.base, self.offsets)

    def check_each(self) -> None:
        numbers = arithmetic.cast(self.get_offsets(), types.int64)
        length = from_index(self.address.argument.length, types.uint64)
        used = numbers if self.mask is None else arithmetic.where(self.mask, numbers, 0)
        worst = reduce_all("maxui", used)
        is_outside = arithmetic.compare("ge", arithmetic.cast(worst, types.uint64), length)

        def blame() -> None:
            # A mask that is all false may read an empty tensor.
            is_used = checks.holds_anywhere(True if self.mask is None else self.mask)
            checks.branch(is_used.name, lambda: self.fail(worst))

        checks.branch(is_outside.name, blame)

    def spell_indices(self) -> str:
        """`%buffer[%indices]`"""
        argument, indices = self.address.argument, self.get_offsets()
        if argument.start != 0:
            indices = arithmetic.binary("add", indices, from_index(argument.start))
        return f"{argument.buffer.name}[{indices.name}]"

    def spell_mask(self) -> str:
        return "" if self.mask is None else f" mask {self.mask.name}"

    def get_bounds(self) -> Bounds:
        rank = len(self.offsets.shape)
        if self.mask is None:
            return Bounds((None,) * rank, True)
        known = self.mask.bounds
        return known if known and rank <= 2 else Bounds((None,) * rank, False)

    def check_corners(self, place: Affine, extents: list[Index], is_exact: bool) -> None:
        low, high = place.get_range(extents)
        is_low = compare("slt", low, 0)
        is_high = compare("sge", high, self.address.argument.length)
        is_outside: str | None = emit(f"arith.ori {is_low}, {is_high} : i1")
        for extent in extents:
            is_outside = both(is_outside, compare("sgt", extent, 0))

        def blame() -> None:
            if not is_exact:
                self.check_each()
                return
            offset = emit(f"arith.select {is_low}, {spell(low)}, {spell(high)} : index")
            self.fail(from_index(offset, types.int64))

        checks.branch(str(is_outside), blame)

    def spell_slice(self, place: Affine, extents: list[Index], is_exact: bool) -> str:
        """`%view[0, 0] extent [...] mask ...`"""
        argument, shape = self.address.argument, self.offsets.shape
        place = Affine(compute("addi", place.base, argument.start), place.strides)
        view = layout.create_view(argument.buffer, place, shape, self.offsets.row_axes)
        text = f"{view}[0, 0]"
        if tuple(extents) != shape:
            sides = [*extents, 1] if self.offsets.row_axes == len(shape) else [1, *extents][-2:]
            text += f" extent [{', '.join(map(str, sides))}]"
        return text if is_exact else text + self.spell_mask()

    def run(
        self,
        results: list[str],
        with_view: Callable[[Affine, list[Index], bool], list[str]],
        with_indices: Callable[[], list[str]],
    ) -> list[str]:
        """Takes the first way where the offsets are affine, and the second elsewhere."""
        known, bounds = self.offsets.affine, self.get_bounds()
        if self.offsets.numel == 1:
            known = Affine(to_index(layout.extract(self.offsets)), (0,) * len(self.offsets.shape))
        if not known:
            self.check_each()
            return with_indices()
        place = Affine(compute("addi", to_index(self.address.base), known.base), known.strides)
        extents = bounds.get_extents(self.offsets.shape)

        guard = both(known.guard, bounds.guard if bounds.is_exact else None)
        check = partial(self.check_corners, place, extents)
        if not guard:
            check(bounds.is_exact)
            return with_view(place, extents, bounds.is_exact)
        # With its checks apart, a load is still computed only where it is needed.
        recheck = self.check_each if known.guard else partial(check, False)
        checks.branch(guard, partial(check, bounds.is_exact), recheck)
        sides = []
        otherwise = with_indices if known.guard else partial(with_view, place, extents, False)
        for build in (partial(with_view, place, extents, bounds.is_exact), otherwise):
            with block() as lines:
                names = build()
                if names:
                    current().add(f"scf.yield {', '.join(names)} : {', '.join(results)}")
            sides.append(region(lines))
        header = f"scf.if {guard} -> ({', '.join(results)})" if results else f"scf.if {guard}"
        return emit_many(len(results), f"{header} {sides[0]} else {sides[1]}")


def _for_each_target(address: pointer, mask: Any, access: Callable[[pointer, Any], Any]) -> Any:
    """An access through a pointer into one of several arguments is a masked one of each."""
    result = None
    for is_chosen, one in pointers.split(address):
        is_on = is_chosen if types.unwrap(mask) is None else is_chosen & mask
        value = access(one, is_on)
        result = value if result is None else arithmetic.where(is_chosen, value, result)
    return result


def load(address: Any, mask: Any, other: Any) -> tensor:
    if isinstance(address, pointer) and address.others:
        return to_tensor(_for_each_target(address, mask, partial(load, other=other)))
    access = _Access.of(address, mask, [], "reads")
    buffer = address.argument.buffer
    is_turned = access.is_by_columns()
    source = access.transpose() if is_turned else access

    def with_view(place: Affine, extents: list[Index], is_exact: bool) -> list[str]:
        part = source.spell_slice(place, extents, is_exact)
        return [emit(f"tile.load {part} : {source.tile_type}")]

    def with_indices() -> list[str]:
        places = source.spell_indices() + source.spell_mask()
        return [emit(f"tile.gather {places} : {buffer.type}, {source.tile_type}")]

    (name,) = source.run([source.tile_type], with_view, with_indices)
    value = tensor(name, buffer.dtype, source.offsets.shape, source.offsets.row_axes)
    if is_turned:
        value = permute(value, [1, 0])
    if access.mask is not None and types.unwrap(other) is not None:
        rest = _convert_element(other, buffer.dtype)
        if str(rest.constant) not in ("0", "0.0", "False"):
            value = arithmetic.where(access.mask, value, access.fit(rest))
    is_scalar = not address.shape and not getattr(mask, "shape", ())
    return layout.extract(value) if is_scalar else value


def _convert_element(value: Any, element: types.dtype) -> tensor:
    """A number that is beyond an integer type wraps, as a tensor's element would."""
    value = types.unwrap(value)
    if isinstance(value, pointer):
        value = pointers.cast(value, element)
    if isinstance(value, int) and element.is_int():
        value = create_constant(value, types.type_of_number(value))
    return arithmetic.convert(value, element)


def store(address: Any, value: Any, mask: Any) -> None:
    buffer = _get_buffer(address)
    if address.others:
        _for_each_target(address, mask, lambda one, is_on: store(one, value, is_on))
        return
    elements = _convert_element(value, buffer.dtype)
    access = _Access.of(address, mask, [elements], "writes")
    elements = access.fit(elements)

    def with_view(place: Affine, extents: list[Index], is_exact: bool) -> list[str]:
        part = access.spell_slice(place, extents, is_exact)
        return emit_many(0, f"tile.store {elements.name}, {part} : {elements.mlir}")

    def with_indices() -> list[str]:
        places = access.spell_indices() + access.spell_mask()
        return emit_many(
            0, f"tile.scatter {elements.name}, {places} : {buffer.type}, {elements.mlir}"
        )

    access.run([], with_view, with_indices)


def update(
    kinds: tuple[str, str, str], address: Any, value: Any, mask: Any, expected: Any = None
) -> tensor:
    """`kinds` are those of `tile.atomic` for floats, signed integers and unsigned ones."""
    buffer = _get_buffer(address)
    if address.others:
        each = partial(update, kinds, value=value, expected=expected)
        return to_tensor(_for_each_target(address, mask, lambda one, is_on: each(one, mask=is_on)))
    element = buffer.dtype
    if expected is not None and element.is_floating() and element.itemsize > 1:
        bits = types.get_unsigned(element)
        new, old = (
            arithmetic.bitcast(_convert_element(x, element), bits) for x in (value, expected)
        )
        target = pointers.cast(address, types.pointer_type(bits))
        return arithmetic.bitcast(update(kinds, target, new, mask, old), element)
    kind = kinds[0 if element.is_floating() else 1 if element.is_int_signed() else 2]
    least = 16 if kind == "addf" or expected is not None else 32
    if not kind or element.primitive_bitwidth < least:
        wanted = "numbers" if kinds[0] else "integers"
        raise TypeError(f"this atomic takes {wanted} of {least} to 64 bits, not {element}")
    operands = [_convert_element(x, element) for x in (value, expected) if x is not None]
    access = _Access.of(address, mask, operands, "updates")
    elements, *awaited = map(access.fit, operands)
    access.check_each()
    places = access.spell_indices() + "".join(f" expected {x.name}" for x in awaited)
    old = elements.like(
        f"tile.atomic {kind} {elements.name}, {places}{access.spell_mask()} "
        f": {buffer.type}, {elements.mlir}"
    )
    return old if address.shape else layout.extract(old)

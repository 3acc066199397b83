"""Loops and branches, and the values that pass through them.

A variable may hold tuples of tensors, pointers and Python's own values. It is taken apart into
leaves, and only those that a region changes become results of its op.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from kiln._jit import arithmetic, layout, pointers, types
from kiln._jit.affine import Affine
from kiln._jit.emitter import Index, block, current, emit_many, region, spell
from kiln._jit.tensor import Argument, pointer, tensor, to_tensor

Variables = dict[str, Any]
Leaves = dict[tuple[str, int], Any]
"""By the variable's name and their place in it."""


class _Targets(tuple[Argument, ...]):
    """The arguments into which a pointer may point."""


def _take_apart(value: Any) -> Iterator[Any]:
    if isinstance(value, pointer):
        choice = value.argument.number if value.choice is None else value.choice
        yield from (_Targets(value.targets), choice, value.base, value.offsets)
    elif isinstance(value, tuple | list):
        yield len(value) * "."
        for item in value:
            yield from _take_apart(item)
    else:
        yield types.unwrap(value)


def _put_together(like: Any, leaves: Iterator[Any]) -> Any:
    first = next(leaves)
    if isinstance(like, pointer):
        choice, base, offsets = next(leaves), next(leaves), next(leaves)
        return pointer(first[0], base, offsets, first[1:], to_tensor(choice) if first[1:] else None)
    if not isinstance(like, tuple | list):
        return first
    items = [_put_together(item, leaves) for item in like]
    return type(like)(*items) if hasattr(like, "_fields") else type(like)(items)


def _flatten(variables: Variables) -> Leaves:
    return {
        (name, number): leaf
        for name, value in variables.items()
        for number, leaf in enumerate(_take_apart(value))
    }


def _rebuild(variables: Variables, changes: Leaves) -> Variables:
    return {
        name: _put_together(
            value, (changes.get((name, i), leaf) for i, leaf in enumerate(_take_apart(value)))
        )
        for name, value in variables.items()
    }


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, tensor) or isinstance(second, tensor):
        return first is second
    return type(first) is type(second) and repr(first) == repr(second) and first == second


def _find_changes(before: Leaves, after: Leaves) -> Leaves:
    """What each leaf that differs has become."""
    changes = {}
    for key, old in before.items():
        new = after.get(key)
        if (isinstance(old, _Targets) and isinstance(new, _Targets)) or _is_same(old, new):
            continue
        if not all(isinstance(leaf, tensor | int | float) for leaf in (old, new)):
            raise TypeError(f"'{key[0]}' must be the same kind of value on every path")
        changes[key] = new
    return changes


def _join_targets(before: Leaves, after: Leaves) -> Leaves:
    """For each pointer that has a further argument, all of them."""
    joined = {}
    for key, old in before.items():
        new = after.get(key)
        if isinstance(old, _Targets) and isinstance(new, _Targets) and {*new} - {*old}:
            joined[key] = _Targets(pointers.join_targets(old, new))
    return joined


def _conform(name: str, leaf: Any, like: tensor) -> tensor:
    value = to_tensor(leaf)
    if (value.dtype, value.shape) != (like.dtype, like.shape):
        raise TypeError(f"'{name}' is {like} on one path, and {value} on another")
    return layout.broadcast_to(value, like.shape, like.row_axes)


def _rename(like: tensor, name: str) -> tensor:
    return tensor(name, like.dtype, like.shape, like.row_axes)


def _spell(values: list[tensor]) -> str:
    """`%a, %b : A, B`"""
    names, kinds = ", ".join(v.name for v in values), ", ".join(v.mlir for v in values)
    return f"{names} : {kinds}" if values else ""


def branch(
    condition: tensor, on_true: Callable[[], Variables], on_false: Callable[[], Variables]
) -> Variables:
    """Returns the variables that both sides define."""
    with block() as first_lines:
        first = on_true()
    with block() as second_lines:
        second = on_false()
    common = {name: value for name, value in first.items() if name in second}
    leaves, after = _flatten(common), _flatten({name: second[name] for name in common})
    changes, targets = _find_changes(leaves, after), _join_targets(leaves, after)
    if condition.shape:
        current().lines += first_lines + second_lines
        chosen = {key: arithmetic.where(condition, leaves[key], x) for key, x in changes.items()}
        return _rebuild(common, chosen | targets)
    with block(first_lines):
        yielded = [to_tensor(leaves[key]) for key in changes]
        current().add(f"scf.yield {_spell(yielded)}")
    with block(second_lines):
        others = [
            _conform(key[0], leaf, like)
            for (key, leaf), like in zip(changes.items(), yielded, strict=True)
        ]
        current().add(f"scf.yield {_spell(others)}")
    kinds = ", ".join(value.mlir for value in yielded)
    names = emit_many(
        len(yielded),
        f"scf.if {condition.name} -> ({kinds}) {region(first_lines)} else {region(second_lines)}",
    )
    results = dict(zip(changes, map(_rename, yielded, names), strict=True))
    return _rebuild(common, results | targets)


class _Carried:
    """The leaves that a loop changes. Finding them takes at least one trace to throw away."""

    def __init__(self, variables: Variables) -> None:
        self.variables, self.leaves = variables, _flatten(variables)
        self.starts: dict[tuple[str, int], tensor] = {}
        self.targets: Leaves = {}

    def name(self, names: list[str] | None = None) -> list[tensor]:
        names = names or [current().name() for _ in self.starts]
        return list(map(_rename, self.starts.values(), names))

    def bind(self, values: list[tensor]) -> Variables:
        return _rebuild(self.variables, dict(zip(self.starts, values, strict=True)) | self.targets)

    def trace(self, body: Callable[[], Variables], lines: list[str]) -> list[tensor] | None:
        """Returns the next values, or None if more leaves have turned out to change."""
        with block(lines):
            result = body()
        after = _flatten({name: result.get(name) for name in self.variables})
        still = {key: leaf for key, leaf in self.leaves.items() if key not in self.starts}
        changes = _find_changes(still, after)
        for key, new in changes.items():
            start = to_tensor(self.leaves[key])
            # A vector takes the orientation that the loop gives it.
            is_turned = isinstance(new, tensor) and new.shape == start.shape
            row_axes = new.row_axes if is_turned else start.row_axes
            self.starts[key] = layout.broadcast_to(start, start.shape, row_axes)
        targets = _join_targets(self.leaves | self.targets, after)
        self.targets |= targets
        if changes or targets:
            return None
        with block(lines):
            return [_conform(key[0], after[key], start) for key, start in self.starts.items()]


def loop(
    bounds: tuple[Index, Index, int],
    variables: Variables,
    body: Callable[[str, Variables], Variables],
    stages: int | None = None,
) -> Variables:
    """`body` also gets the name of the counter."""
    carried, counter = _Carried(variables), current().name()
    following = None
    while following is None:
        inside, lines = carried.name(), list[str]()
        following = carried.trace(lambda: body(counter, carried.bind(inside)), lines)  # noqa: B023
    with block(lines):
        current().add(f"scf.yield {_spell(following)}")
    header = "scf.for {} = {} to {} step {}".format(counter, *map(spell, bounds))
    if inside:
        pairs = zip(inside, carried.starts.values(), strict=True)
        header += f" iter_args({', '.join(f'{a.name} = {b.name}' for a, b in pairs)})"
        header += f" -> ({', '.join(value.mlir for value in inside)})"
    op = f"{header} {region(lines)}" + f" {{tile.stages = {stages}}}" * (stages is not None)
    return carried.bind(carried.name(emit_many(len(inside), op)))


def loop_while(
    variables: Variables, test: Callable[[Variables], Any], body: Callable[[Variables], Variables]
) -> Variables:
    """`scf.while` carries scalars, so tiles wait in memory."""
    carried = _Carried(variables)
    following = None
    while following is None:
        inside, lines = carried.name(), list[str]()
        following = carried.trace(lambda: body(carried.bind(inside)), lines)  # noqa: B023
    starts = list(carried.starts.values())
    buffers = {i: layout.spill(start) for i, start in enumerate(starts) if start.shape}

    def fetch(values: list[tensor]) -> list[tensor]:
        return [
            layout.read(buffers[i], Affine(0, layout.get_dense_strides(value.shape)), value)
            if value.shape
            else replace(value)
            for i, value in enumerate(values)
        ]

    def get_scalars(values: list[tensor]) -> list[tensor]:
        return [value for value in values if not value.shape]

    tested, inside = carried.name(), carried.name()
    with block() as test_lines:
        holds = to_condition(test(carried.bind(fetch(tested))))
        if holds.shape:
            raise TypeError("the function of a reduction or a scan cannot have this loop")
        current().add(f"scf.condition({holds.name}) {_spell(get_scalars(tested))}")
    arguments = ", ".join(f"{value.name}: {value.mlir}" for value in get_scalars(inside))
    lines = [f"^body({arguments}):"]
    following = carried.trace(lambda: body(carried.bind(fetch(inside))), lines) or []
    with block(lines):
        for i, buffer in buffers.items():
            layout.write_dense(following[i], buffer)
        current().add(f"scf.yield {_spell(get_scalars(following))}")

    pairs = zip(get_scalars(tested), get_scalars(starts), strict=True)
    inits = ", ".join(f"{a.name} = {b.name}" for a, b in pairs)
    kinds = ", ".join(value.mlir for value in get_scalars(starts))
    op = f"scf.while ({inits}) : ({kinds}) -> ({kinds}) {region(test_lines)} do {region(lines)}"
    names = iter(emit_many(len(get_scalars(starts)), op))
    return carried.bind(fetch([v if v.shape else _rename(v, next(names)) for v in starts]))


def to_condition(value: Any) -> tensor:
    condition = arithmetic.convert(value, types.int1)
    if current().is_elementwise:
        return condition
    if condition.numel != 1:
        raise TypeError(f"a condition must be a scalar, not {value}; tl.where chooses by element")
    return layout.reshape(condition, (), 0)

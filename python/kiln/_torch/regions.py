"""Builds branches and loops as `scf.if` and `scf.while`, from functions that build their blocks.

They carry tensors and sizes. The compiler's shape analysis does not look through these ops, so
wherever a size is known on both sides of one, a reshape on the far side says so.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch

from kiln._compiler import Block, Type, Value
from kiln._torch.builder import Builder, Tensor
from kiln._torch.types import (
    Scalar,
    Size,
    TensorType,
    UnsupportedError,
    expression,
    is_static,
    replace,
)

Carried = Any
"""A `Tensor` or a `Size`."""
Condition = Any
"""A `Tensor` with one element, or a symbolic bool."""
Outline = TensorType | None
"""A tensor's type, with None for a size that depends on the path. None alone is an index."""


class RegionBuilder(Builder):
    def branch(
        self,
        condition: Condition,
        on_true: Callable[[], Sequence[Carried]],
        on_false: Callable[[], Sequence[Carried]],
    ) -> list[Carried]:
        """The results of one of the two functions, which may differ in their sizes."""
        if isinstance(holds := self._as_bool(condition), bool):
            return list(on_true() if holds else on_false())
        blocks, results, values = [self.ir.add_block(), self.ir.add_block()], [], []
        for block, build in zip(blocks, (on_true, on_false), strict=True):
            with self._inside(block):
                results.append(build())
                values.append(list(map(self._value, results[-1])))
        outlines = [self._meet(*pair) for pair in zip(*results, strict=True)]
        for block, own, given in zip(blocks, results, values, strict=True):
            with self._inside(block):
                self.ir.op("scf.yield", list(map(self._widen, own, given, outlines)), [])
        types = list(map(self._type, outlines))
        merged = self.ir.op("scf.if", [self.sizes.condition(holds)], types, blocks)
        return list(map(self._receive, merged, outlines))

    def loop(
        self,
        initial: Sequence[Carried],
        goes_on: Callable[..., Condition],
        body: Callable[..., Sequence[Carried]],
    ) -> list[Carried]:
        """`while goes_on(*states): states = body(*states)`, where each tensor keeps its type.

        Any further tensors that `body` returns are collected. Their stacks follow the last states.
        """
        count, before, after = len(initial), self.ir.add_block(), self.ir.add_block()
        outlines = [x if isinstance(x, Tensor) else None for x in initial]
        with self._inside(after):
            results = body(*(self._receive(self._add_argument(after, o), o) for o in outlines))
            states = list(map(self._keep, results[:count], outlines))
        items = results[count:]
        stacks = [TensorType((None, *self._outline(x).shape), x.dtype) for x in items]
        with self._inside(after):
            for item, stack in zip(items, stacks, strict=True):
                operands = [self._add_argument(after, stack), item.value]
                states += self.ir.op("kiln.append", operands, [self._type(stack)])
            self.ir.op("scf.yield", states, [])
        carried = [*outlines, *stacks]
        with self._inside(before):
            given = [self._add_argument(before, outline) for outline in carried]
            holds = self._as_bool(goes_on(*map(self._receive, given, outlines)))
            self.ir.op("scf.condition", [self.sizes.condition(holds), given], [])
        starts = [*map(self._value, initial), *map(self._start_stack, stacks)]
        last = self.ir.op("scf.while", starts, list(map(self._type, carried)), [before, after])
        return list(map(self._receive, last, carried))

    def repeat(
        self, count: Size, initial: Sequence[Carried], body: Callable[..., Sequence[Carried]]
    ) -> list[Carried]:
        """A `loop` of `count` steps, whose `body` takes the step's number before the states."""
        _, *results = self.loop(
            [0, *initial],
            lambda step, *_: step < count,
            lambda step, *states: [step + 1, *body(step, *states)],
        )
        states, stacks = results[: len(initial)], results[len(initial) :]
        return [*states, *(self.reshape(x, replace(x.shape, 0, count)) for x in stacks)]

    @contextmanager
    def _inside(self, block: Block) -> Iterator[None]:
        with self.ir.inside(block), self.sizes.scope():
            yield

    def _as_bool(self, condition: Condition) -> Scalar:
        if isinstance(condition, Tensor):
            return self.sizes.read(condition.to(torch.bool)) > 0
        return expression(condition)

    # What crosses the edge of a block

    def _outline(self, x: Tensor) -> TensorType:
        """Forgets the sizes of a tensor that were known only in the block that made it."""
        return TensorType(tuple(n if self.sizes.can_compute(n) else None for n in x.shape), x.dtype)

    def _meet(self, a: Carried, b: Carried) -> Outline:
        if not (isinstance(a, Tensor) or isinstance(b, Tensor)):
            return None
        if len({(x.rank, x.dtype) if isinstance(x, Tensor) else None for x in (a, b)}) > 1:
            raise UnsupportedError("the branches' results differ in rank or element type")
        pairs = zip(self._outline(a).shape, b.shape, strict=True)
        return TensorType(tuple(m if m == n else None for m, n in pairs), a.dtype)

    def _type(self, outline: Outline) -> Type:
        return self.ir.index if outline is None else self.ir.type(outline)

    def _add_argument(self, block: Block, outline: Outline) -> Value:
        return block.add_argument(self._type(outline))

    def _widen(self, x: Carried, value: Value, outline: Outline) -> Value:
        if outline is None or x.static_shape == outline.static_shape:
            return value
        return self.ir.op("tensor.cast", [value], [self._type(outline)])[0]

    def _keep(self, state: Carried, outline: Outline) -> Value:
        return self._value(state if outline is None else self.reshape(state, outline.shape))

    def _start_stack(self, stack: TensorType) -> Value:
        empty = self.full(tuple(0 if n is None else n for n in stack.shape), 0, stack.dtype)
        return self._widen(empty, empty.value, stack)

    def _receive(self, value: Value, outline: Outline) -> Carried:
        if outline is None:
            return self.sizes.name(value)
        own = tuple(n if is_static(n) else sympy.Dummy(integer=True) for n in outline.shape)
        x = Tensor(own, outline.dtype, value, self)
        for axis, size in enumerate(own):
            self.sizes.bind_dimension(size, x, axis)
        return self.reshape(
            x, (m if n is None else n for m, n in zip(own, outline.shape, strict=True))
        )

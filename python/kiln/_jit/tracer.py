"""Runs a kernel's statements once, on tensors that stand for its values.

Python itself evaluates each expression. What depends only on constexprs happens now, and the rest
becomes ops.
"""

import ast
import builtins
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kiln._errors import Error
from kiln._jit import arithmetic, checks, environment, flow, printing, types
from kiln._jit.emitter import Check, compute, current, emit, spell
from kiln._jit.flow import Variables
from kiln._jit.source import Source
from kiln._jit.tensor import Value, from_index, tensor, to_index, to_tensor

Deferred = Callable[[], Any]
_RESULT = "the result"


@dataclass
class Range:
    """The bounds of a loop that stays one."""

    start: Any
    stop: Any
    step: Any
    stages: int | None


def create_range(
    first: Any, stop: Any = None, step: Any = None, num_stages: Any = None, *_: Any, **hints: Any
) -> Range:
    """Python's `range`. A GPU starts the copies of up to `num_stages` steps at once."""
    step = 1 if step is None else step
    stages = types.unwrap(num_stages)
    if stages is not None and (type(stages) is not int or not 0 <= stages < 2**31):
        raise ValueError(f"num_stages must be a constant from 0 up, not {stages!r}")
    return Range(0, first, step, stages) if stop is None else Range(first, stop, step, stages)


def _combine_logically(op: str, *parts: Deferred) -> Any:
    """A value that is known may end the chain, as in Python."""
    tensors = []
    for part in parts:
        if isinstance(value := types.unwrap(part()), tensor):
            tensors.append(arithmetic.cast(value, types.int1))
        elif (isinstance(value, Value) or bool(value)) == (op == "or"):
            return value
    return functools.reduce(functools.partial(arithmetic.binary, op), tensors) if tensors else value


def _negate_logically(part: Deferred) -> Any:
    value = part()
    return arithmetic.compare("eq", value, False) if isinstance(value, tensor) else not value


def _choose(test: Deferred, on_true: Deferred, on_false: Deferred) -> Any:
    if not isinstance(condition := test(), tensor):
        return on_true() if condition else on_false()
    return flow.branch(
        flow.to_condition(condition), lambda: {_RESULT: on_true()}, lambda: {_RESULT: on_false()}
    )[_RESULT]


class _Sizes(tuple[Any, ...]):
    """A kernel's shapes also compare with lists, and join them."""

    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return tuple(self) == (tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self, other: Any) -> "_Sizes":
        return _Sizes((*self, *other))

    def __radd__(self, other: Any) -> "_Sizes":
        return _Sizes((*other, *self))

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        return _Sizes(part) if isinstance(key, slice) else part


def _read_attribute(owner: Any, name: str) -> Any:
    # A constexpr is a plain Python value here, and still has its `value`.
    if name == "value" and not hasattr(owner, name):
        return owner
    found = environment.read_attribute(owner, name)
    is_shape = name in ("shape", "block_shape") and isinstance(found, tuple | list)
    return _Sizes(found) if is_shape else found


def _extend(builtin: Callable[..., Any], op: str) -> Callable[..., Any]:
    def call(*values: Any, **options: Any) -> Any:
        if not any(isinstance(value, tensor) for value in values):
            return builtin(*values, **options)
        return functools.reduce(functools.partial(arithmetic.binary, op), values)

    return call


def check_assertion(condition: Any, message: str) -> None:
    message = f"the assertion failed{': ' * bool(message)}{message}"
    check = Check(current().place, message, is_assertion=True)

    def record() -> Variables:
        checks.report(check)
        return {}

    flow.branch(checks.holds_anywhere(~arithmetic.convert(condition, types.int1)), record, dict)


_BUILTINS = vars(builtins) | {
    "range": create_range,
    "min": _extend(min, "minnum"),
    "max": _extend(max, "maxnum"),
    "abs": lambda value: value.abs() if isinstance(value, tensor) else abs(value),
    "print": printing.device_print,
    "__all": functools.partial(_combine_logically, "and"),
    "__any": functools.partial(_combine_logically, "or"),
    "__not": _negate_logically,
    "__choose": _choose,
    "__read": _read_attribute,
}


def _returns(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Return) for node in ast.walk(statement))


class Tracer:
    """One call of one function."""

    def __init__(self, source: Source, arguments: Variables) -> None:
        self.source, self.variables = source, dict(arguments)
        self.loops = 0
        """Those around the present statement, unrolled or not."""
        self.outer = environment.capture(source) | {"__builtins__": _BUILTINS}

    def call(self) -> Any:
        emitter = current()
        caller = emitter.place
        self.run(self.source.tree.body)
        emitter.place = caller
        return self.variables.get(_RESULT)

    def evaluate(self, expression: ast.expr | ast.AugAssign) -> Any:
        code, scope = self.source.compile(expression), self.outer | self.variables
        result = eval(code, scope)
        for node in ast.walk(expression) if self.source.has_walrus else ():
            if isinstance(node, ast.NamedExpr) and node.target.id in scope:
                self.assign(node.target, scope[node.target.id])
        return types.unwrap(result)

    def run(self, statements: Sequence[ast.stmt]) -> None:
        """Stops once the function has its result."""
        for number, statement in enumerate(statements):
            place = current().place = self.source.locate(statement)
            try:
                if isinstance(statement, ast.If) and _returns(statement):
                    # What follows runs only on the sides that go on.
                    return self.visit_if(statement, statements[number + 1 :])
                self.visit(statement)
            except Error:
                raise
            except Exception as error:
                raise place.blame(str(error) or type(error).__name__) from error
            if _RESULT in self.variables:
                break
        return None

    def visit(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Expr(value):
                self.evaluate(value)
            case ast.Assign(targets, value):
                result = self.evaluate(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(ast.Name(name), annotation, ast.expr() as value) if (
                "constexpr" in ast.unparse(annotation)
            ):
                self.variables[name] = self.evaluate(value)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self.assign(target, self.evaluate(value))
            case ast.AugAssign(target):
                self.assign(target, self.evaluate(statement))
            case ast.Return(value):
                self.variables[_RESULT] = value and self.evaluate(value)
            case ast.Assert(test, message):
                self.visit_assert(
                    self.evaluate(test), str(self.evaluate(message)) if message else ""
                )
            case ast.If():
                self.visit_if(statement, None)
            case ast.For(orelse=[]):
                self.visit_for(statement)
            case ast.While(orelse=[]):
                self.visit_while(statement)
            case ast.Pass():
                pass
            case _:
                raise SyntaxError("a kernel cannot have this statement")

    def assign(self, target: ast.expr, value: Any) -> None:
        """A number becomes a scalar of the kernel, unless it is annotated as a constexpr."""
        if isinstance(target, ast.Name):
            is_number = isinstance(types.unwrap(value), int | float)
            self.variables[target.id] = to_tensor(value) if is_number else value
        elif not isinstance(target, ast.Tuple | ast.List):
            raise SyntaxError("a kernel can only assign to names; tl.store writes to memory")
        elif not isinstance(value, tuple | list) or len(value) != len(target.elts):
            raise ValueError(f"cannot unpack {value!r} into {len(target.elts)} names")
        else:
            for part, item in zip(target.elts, value, strict=True):
                self.assign(part, item)

    @staticmethod
    def visit_assert(condition: Any, message: str) -> None:
        if isinstance(condition, tensor):
            check_assertion(condition, message)
        elif not condition:
            raise AssertionError(f"the assertion failed{': ' * bool(message)}{message}")

    def run_with(self, variables: Variables, statements: Sequence[ast.stmt]) -> Variables:
        place, self.variables = current().place, dict(variables)
        self.run(statements)
        current().place = place
        return self.variables

    def visit_if(self, statement: ast.If, rest: Sequence[ast.stmt] | None) -> None:
        """With `rest`, each side goes on to the end of the function."""
        sides = [[*side, *(rest or [])] for side in (statement.body, statement.orelse)]
        condition, before = self.evaluate(statement.test), self.variables
        if not isinstance(condition, tensor):
            return self.run(sides[0 if isinstance(condition, Value) or condition else 1])
        if rest is not None and self.loops:
            raise SyntaxError("a kernel cannot return from within a loop")

        def run_side(side: list[ast.stmt]) -> Variables:
            after = self.run_with(before, side)
            return after if rest is None else {_RESULT: after.get(_RESULT)}

        self.variables = flow.branch(
            flow.to_condition(condition), lambda: run_side(sides[0]), lambda: run_side(sides[1])
        )
        return None

    def run_step(self, variables: Variables, body: Sequence[ast.stmt]) -> Variables:
        self.loops += 1
        after = self.run_with(variables, body)
        self.loops -= 1
        if _RESULT in after:
            raise SyntaxError("a kernel cannot return from within a loop")
        return after

    def visit_for(self, statement: ast.For) -> None:
        steps = self.evaluate(statement.iter)
        if not isinstance(statement.target, ast.Name) or isinstance(steps, Value):
            raise SyntaxError("a loop takes one name, and a range or a tuple")
        name = statement.target.id
        if not isinstance(steps, Range):
            for item in steps:
                self.variables = self.run_step(self.variables | {name: item}, statement.body)
            return

        bounds = [to_tensor(bound) for bound in (steps.start, steps.stop, steps.step)]
        if any(bound.shape or not bound.dtype.is_int() for bound in bounds):
            raise TypeError(f"a range takes scalar integers, not {', '.join(map(str, bounds))}")
        kind = functools.reduce(
            lambda x, y: types.promote((x, y), (False, False), False), (b.dtype for b in bounds)
        )
        start, stop, step = map(to_index, bounds)
        if step == 0:
            raise ValueError("a range cannot have a step of 0")
        is_plain = isinstance(step, int) and step > 0

        def body(counter: str, variables: Variables) -> Variables:
            position = (
                counter if is_plain else compute("addi", start, compute("muli", counter, step))
            )
            value = replace(from_index(position, kind), is_position=True)
            return self.run_step(variables | {name: value}, statement.body)

        # An earlier integer of that name takes the counter's last value.
        outer, earlier = dict(self.variables), self.variables.get(name)
        if not isinstance(earlier, tensor) or (earlier.dtype, earlier.shape) != (kind, ()):
            outer.pop(name, None)
        counts = (start, stop, int(step)) if is_plain else (0, _count_steps(start, stop, step), 1)
        self.variables = flow.loop(counts, outer, body, steps.stages)

    def visit_while(self, statement: ast.While) -> None:
        def test(variables: Variables) -> Any:
            self.variables = variables
            return self.evaluate(statement.test)

        self.variables = flow.loop_while(
            self.variables, test, lambda variables: self.run_step(variables, statement.body)
        )


def _count_steps(start: Any, stop: Any, step: Any) -> Any:
    """Of any sign. A step of 0 gives none."""
    is_zero = emit(f"arith.cmpi eq, {spell(step)}, {spell(0)} : index")
    divisor = emit(f"arith.select {is_zero}, {spell(1)}, {spell(step)} : index")
    count = compute("ceildivsi", compute("subi", stop, start), divisor)
    return emit(f"arith.select {is_zero}, {spell(0)}, {spell(count)} : index")

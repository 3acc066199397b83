"""Writes seeded random kernels in Triton's language, and runs their source in NumPy.

All values are integers, or floats that hold small ones, so every result is exact.
"""

import linecache
import random
from types import SimpleNamespace

import numpy as np

SIZE = 2**19
"""Of `x`, which holds int32, and of `f`, which holds f32. No offset is greater."""
PROGRAMS = 4


class Writer:
    """Each method adds the statements that it needs, and returns an expression."""

    def __init__(self, seed):
        self.rng, self.lines, self.names, self.counters = random.Random(seed), [], 0, []
        self.indent = 1

    def say(self, statement):
        self.lines.append("    " * self.indent + statement)

    def let(self, expression):
        self.names += 1
        self.say(f"v{self.names} = {expression}")
        return f"v{self.names}"

    def pick(self, *choices):
        choice = self.rng.choice(choices)
        return choice() if callable(choice) else choice

    def number(self):
        return self.pick("a", "b", "a", "b", "0", "1", "2", "17", "pid", *self.counters)

    def line(self, size):
        steps, number = f"tl.arange(0, {size})", self.number
        return self.let(
            self.pick(
                steps,
                steps,
                f"pid // 2 * {size} + {steps}",
                f"{steps} + {number()}",
                f"{number()} * {steps} + {number()}",
                f"{size} - {steps}",
                f"({steps} + {number()}) % ({number()} + 9)",
                f"tl.where({steps} < {number()} * 3, {steps}, 0)",
                f"{steps} // 2",
            )
        )

    def condition(self, x):
        bound = f"{self.number()} * 3"
        return self.pick(*(f"({x} {op} {bound})" for op in ("<", "<", "<=", "!=")), f"({x} >= 2)")

    def load(self, shape, array="x"):
        rows, columns = f"{self.line(shape[0])}[:, None]", f"{self.line(shape[1])}[None, :]"
        offsets = self.let(f"{rows} * {self.number()} + {columns} * {self.pick(1, 1, self.number)}")
        masks = [self.condition(x) for x in self.rng.choices([rows, columns, columns], k=2)]
        mask = self.pick(masks[0], " & ".join(masks), " & ".join(masks), " | ".join(masks))
        if self.rng.random() < 0.2:
            offsets, mask = self.pick(
                (f"{offsets} % 777", mask), (offsets, f"({mask}) & ({offsets} < 777)")
            )
        return self.let(f"tl.load({array} + {offsets}, {mask}, {self.pick(0, 0, 7, -1)})")

    def loop(self, start, step):
        """`step` gives the next value from the name of the present one."""
        carried, counter = self.let(start), f"i{self.names}"
        self.say(f"for {counter} in range({self.pick('3', '0, a, 16', 'pid', 'b, 0, -9')}):")
        self.indent += 1
        self.counters.append(counter)
        self.say(f"{carried} = {step(carried)}")
        self.counters.pop()
        self.indent -= 1
        return carried

    def branch(self, on_true, on_false):
        result = self.let(on_false())
        self.say(f"if {self.pick('pid % 2 == 0', 'a < b')}:")
        self.indent += 1
        self.say(f"{result} = {on_true()}")
        self.indent -= 1
        return result

    def product(self, shape):
        depth, element = self.pick(16, 32), self.pick("tl.float32", "tl.float16")

        def operand(own):
            if self.rng.random() < 0.3:
                return f"tl.cast({self.load(own[::-1], 'f')}, {element}).T"
            return f"tl.cast({self.load(own, 'f')}, {element})"

        def step(sums):
            lhs, rhs = operand((shape[0], depth)), operand((depth, shape[1]))
            return self.pick(f"tl.dot({lhs}, {rhs}, {sums})", f"tl.dot({lhs}, {rhs}, -{sums})")

        return f"tl.cast({self.loop(f'tl.zeros({shape}, tl.float32)', step)}, tl.int32)"

    def tile(self, shape, depth):
        if depth == 0:
            return self.load(shape)
        axis = self.rng.randrange(2)

        def operand(own=shape):
            return self.tile(own, self.rng.randrange(depth // 2, depth))

        def spread(totals):
            return f"{operand()} - ({totals} * 3){'[:, None]' if axis else '[None, :]'}"

        def accumulate():
            return self.loop(f"tl.zeros({shape}, tl.int32)", lambda x: f"{x} + {operand()}")

        def turn(x):
            return f"{x}.T + {operand()}" if shape[0] == shape[1] else f"{operand()} - {x} * 2"

        return self.let(
            self.pick(
                lambda: f"{operand()} * {operand((1, shape[1]))} + {operand((shape[0], 1))}",
                lambda: f"tl.where({self.condition(operand())}, {operand()}, {self.number()})",
                lambda: f"tl.maximum({operand()}, {operand(shape[::-1])}.T)",
                lambda: f"tl.reshape({operand(shape[::-1])}, {shape})",
                lambda: f"tl.broadcast_to({operand((shape[0], 1))}, {shape})",
                lambda: f"tl.{self.pick('flip', 'cumsum')}({operand()}, {axis})",
                lambda: spread(f"tl.{self.pick('sum', 'max', 'min')}({operand()} + 5, {axis})"),
                lambda: spread(f"tl.sum({accumulate()}, {axis})"),
                lambda: f"tl.sum({operand()}[:, :, None] ^ {operand((shape[1], 2))}[None], 2)",
                lambda: self.loop(operand(), turn),
                lambda: self.branch(operand, operand),
                lambda: self.product(shape),
            )
        )


def write_kernel(seed):
    """The source of `kernel(x, f, y, a, b)`, and the shape of `y`. `a` and `b` are below 40."""
    writer = Writer(seed)
    rows, columns = 2 ** writer.rng.randrange(7), 2 ** writer.rng.randrange(8)
    writer.say("pid = tl.program_id(0)")
    result = writer.tile((rows, columns), writer.pick(1, 2, 2, 3))
    writer.say(f"i, j = tl.arange(0, {rows})[:, None], tl.arange(0, {columns})[None, :]")
    mask = writer.pick(None, "j < a * 2", "(i < b) & (j < a * 3)")
    writer.say(f"tl.store(y + (pid * {rows} + i) * {columns} + j, {result}, {mask})")
    return "\n".join(["def kernel(x, f, y, a, b):", *writer.lines, ""]), (PROGRAMS, rows, columns)


def define(source, language):
    """The function, with `language` as its `tl`."""
    name = f"random kernel {hash(source)}"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope = {"tl": language, "__name__": __name__}
    exec(compile(source, name, "exec"), scope)
    return scope["kernel"]


class Pointer:
    __array_ufunc__ = None

    def __init__(self, array, offsets=0):
        self.array, self.offsets = array.reshape(-1), offsets

    def __add__(self, offsets):
        return Pointer(self.array, self.offsets + offsets)

    def load(self, mask, other):
        elements = self.array[np.where(mask, self.offsets, 0)]
        return np.where(mask, elements, other)

    def store(self, value, mask):
        mask = np.broadcast_to(True if mask is None else mask, value.shape)
        self.array[self.offsets[mask]] = value[mask]


def run_in_numpy(source, x, f, y, a, b):
    for pid in range(PROGRAMS):
        names = ("where", "maximum", "flip", "max", "min", "reshape", "broadcast_to", "zeros")
        language = SimpleNamespace(
            **{name: getattr(np, name) for name in (*names, "int32", "float16", "float32")},
            load=Pointer.load,
            store=Pointer.store,
            program_id=lambda axis, pid=pid: np.int32(pid),
            arange=lambda start, end: np.arange(start, end, dtype=np.int32),
            cast=lambda x, dtype: x.astype(dtype),
            dot=lambda x, y, sums: sums + x.astype(np.float32) @ y,
            sum=lambda x, axis: x.sum(axis, np.int32),
            cumsum=lambda x, axis: x.cumsum(axis, np.int32),
        )
        define(source, language)(Pointer(x), Pointer(f), Pointer(y), np.int32(a), np.int32(b))


def draw_arguments(seed):
    """`x`, `f`, and three pairs of `a` and `b`."""
    rng = np.random.default_rng(seed)
    x, f = rng.integers(-99, 99, (2, SIZE), np.int32)
    return x, (f // 9).astype(np.float32), rng.integers(2, 40, (3, 2)).tolist()

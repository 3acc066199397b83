"""The networks that a calibration times. Between them, they do every kind of work."""

import math

import numpy as np
from numpy.typing import NDArray

from kiln._options import Source


class _Chain:
    """Writes layers that each read the one before, so that data lies where it does in a model."""

    def __init__(self, *shape: int) -> None:
        self.shape, self.value = shape, "%x"
        self._header = f"func.func @main(%x: {self.type()})"
        self._lines: list[str] = []
        self._weights: dict[str, NDArray[np.uint8]] = {}

    def type(self, *shape: int) -> str:
        return f"tensor<{'x'.join(map(str, shape or self.shape))}xf32>"

    def apply(self, text: str, *shape: int, others: str = "") -> None:
        """`text` has `{}` for the last value, and `others` the types of its other operands."""
        self._emit(f"{text} : ({self.type()}{others}) -> {self.type(*shape)}")
        self.shape = shape or self.shape

    def map(self, text: str) -> None:
        self._emit(f"{text} : {self.type()}")

    def reshape(self, *shape: int) -> None:
        self._emit(f"reshape {{}} to {list(shape)} : {self.type()} -> {self.type(*shape)}")
        self.shape = shape

    def transpose(self, *order: int) -> None:
        self.apply(f"transpose {{}} {list(order)}", *(self.shape[axis] for axis in order))

    def add(self, other: str) -> None:
        self.apply(f"add {{}}, {other}", others=f", {self.type()}")

    def convolve(self, filters: int, window: int, stride: int = 1, groups: int = 1) -> None:
        batch, channels, side, _ = self.shape
        shape = (filters, channels // groups, window, window)
        name, side = self._weight(shape, math.prod(shape[1:])), (side - 1) // stride + 1
        layout = f"strides {[stride] * 2} dilations [1, 1] pads {[window // 2] * 4}"
        text = f"conv {{}}, {name} {layout} groups {groups}"
        self.apply(text, batch, filters, side, side, others=f", {self.type(*shape)}")
        self.map("relu {}")

    def multiply(self, columns: int) -> None:
        shape = (self.shape[-1], columns)
        text = f"matmul {{}}, {self._weight(shape, shape[0])}"
        self.apply(text, *self.shape[:-1], columns, others=f", {self.type(*shape)}")

    def finish(self, name: str) -> Source:
        body = "\n".join([*self._lines, f"return {self.value} : {self.type()}"])
        text = f"{self._header} -> {self.type()} {{\n{body}\n}}"
        return Source(name, mlir=text, weights=self._weights)

    def _emit(self, text: str) -> None:
        result = f"%v{len(self._lines)}"
        self._lines.append(f"{result} = kiln.{text.replace('{}', self.value)}")
        self.value = result

    def _weight(self, shape: tuple[int, ...], terms: int) -> str:
        name = f"w{len(self._weights)}"
        values = np.random.default_rng(len(self._weights)).random(shape, np.float32) - 0.5
        self._weights[name] = (values * math.sqrt(20 / terms)).ravel().view(np.uint8)
        self._lines.append(f"%{name} = kiln.constant dense_resource<{name}> : {self.type(*shape)}")
        return f"%{name}"


def _add_encoder(net: _Chain, heads: int) -> None:
    tokens, width = net.shape
    before = net.value
    net.map("layer_norm {} axes [1] epsilon 1.0e-5")
    net.multiply(width)
    net.reshape(1, tokens, heads, width // heads)
    net.transpose(0, 2, 1, 3)
    net.apply("attention {}, {}, {} scale 0.125", others=f", {net.type()}" * 2)
    net.transpose(0, 2, 1, 3)
    net.reshape(tokens, width)
    net.multiply(3 * width)
    net.map("gelu {}")
    net.multiply(width)
    net.add(before)


def write_float_probe() -> Source:
    net = _Chain(1, 3, 128, 128)
    net.convolve(32, 3, stride=2)
    for channels, window in ((96, 3), (144, 5)):
        net.convolve(channels, 1)
        net.convolve(channels, window, stride=window // 2, groups=channels)
        net.convolve(32, 1)
    net.convolve(64, 3)
    layout = "window [3, 3] strides [1, 1] dilations [1, 1] pads [1, 1, 1, 1]"
    net.apply(f"pool max {{}} {layout}")
    net.convolve(128, 3, stride=2)
    net.convolve(128, 3)
    net.convolve(384, 1)
    net.convolve(384, 3, groups=384)
    net.convolve(256, 1)
    net.reshape(256, 256)
    net.transpose(1, 0)
    _add_encoder(net, heads=4)
    net.map("softmax {} axis 1")
    net.reshape(64, 1024)
    net.multiply(768)
    net.apply("reduce mean {} axes [0]", 1, 768)
    # Rows this few wait for their weights, of which there are more than most caches hold.
    for columns in (4096, 2048, 16):
        net.multiply(columns)
        net.map("tanh {}")
    return net.finish("the calibration's network")


def write_quantised_probe() -> Source:
    net = _Chain(1, 32, 32, 32)
    net.convolve(128, 1)
    net.convolve(64, 3, stride=2)
    net.reshape(64, 256)
    net.multiply(768)
    net.map("relu {}")
    net.multiply(256)
    return net.finish("the calibration's quantised network")

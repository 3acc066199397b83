"""Draws networks of the usual families, with random widths, depths, windows and sizes."""

import math
import random
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper


class Network:
    """`x` is the last tensor, and `width` its channels or features."""

    def __init__(self, seed: int) -> None:
        self.choose = random.Random(seed).choice
        self._rng = np.random.default_rng(seed)
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self.x, self.width, self.shape = "x", 0, [0]

    def add(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """An operand is a tensor's name, or a constant."""
        names = [x if isinstance(x, str) else self._store(x) for x in operands]
        self.x = f"t{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [self.x], **attributes))
        return self.x

    def convolve(self, filters: int, window: int, stride: int = 1, groups: int = 1) -> str:
        weight = self._draw(self.width // groups * window**2, filters).reshape(
            filters, -1, window, window
        )
        self.width = filters
        layout = {"strides": [stride] * 2, "pads": [window // 2] * 4, "group": groups}
        return self.add("Conv", self.x, weight, self._draw(1, filters)[0], **layout)

    def multiply(self, columns: int) -> str:
        self.add("MatMul", self.x, self._draw(self.width, columns))
        self.width = columns
        return self.add("Add", self.x, self._draw(1, columns)[0])

    def activate(self, operator: str = "Relu") -> str:
        return self.add(operator, self.x)

    def normalise(self) -> str:
        return self.add("LayerNormalization", self.x, *self._draw(2, self.width))

    def start_image(self) -> None:
        side = self.choose([64, 96, 128, 160, 192, 224])
        self.shape, self.width = [self.choose([1, 1, 2]), 3, side, side], 3
        self.convolve(self.choose([16, 24, 32, 48]), self.choose([3, 3, 7]), stride=2)
        self.activate()

    def classify(self) -> None:
        self.add("Flatten", self.add("GlobalAveragePool", self.x))
        self.multiply(self.choose([10, 100, 1000]))

    def finish(self) -> onnx.ModelProto:
        given = helper.make_tensor_value_info("x", TensorProto.FLOAT, self.shape)
        result = helper.make_empty_tensor_value_info(self.x)
        graph = helper.make_graph(self._nodes, "network", [given], [result], self._constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])

    def _draw(self, rows: int, columns: int) -> NDArray[np.float32]:
        return (self._rng.random((rows, columns), np.float32) - 0.5) * math.sqrt(12 / rows)

    def _store(self, value: Any) -> str:
        self._constants.append(numpy_helper.from_array(np.array(value), f"c{len(self._constants)}"))
        return str(self._constants[-1].name)


def plain(net: Network) -> None:
    net.start_image()
    for _ in range(net.choose([2, 3, 4])):
        width = net.width * net.choose([3, 4]) // 2
        for _ in range(net.choose([1, 2, 3])):
            net.convolve(width, net.choose([3, 3, 5]))
            net.activate()
        net.add("MaxPool", net.x, kernel_shape=[2, 2], strides=[2, 2])
    net.classify()


def residual(net: Network) -> None:
    net.start_image()
    windows, narrowing = net.choose([((3, 3), 1), ((1, 3, 1), 4)])
    for width in (net.choose([32, 48, 64]) * narrowing * 2**i for i in range(3)):
        net.convolve(width, 1, stride=2)
        for _ in range(net.choose([1, 2, 3])):
            before = net.activate()
            for window in windows[:-1]:
                net.convolve(width // narrowing, window)
                net.activate()
            net.add("Add", net.convolve(width, windows[-1]), before)
    net.classify()


def inverted(net: Network) -> None:
    net.start_image()
    activation = net.choose(["Relu", "HardSwish"])
    for width in (net.choose([16, 24, 32]) * factor for factor in (1, 2, 3, 6)):
        wide, window = width * net.choose([3, 4, 6]), net.choose([3, 5])
        for stride in (2, *[1] * net.choose([0, 1, 2])):
            before = net.x
            net.convolve(wide, 1)
            net.activate(activation)
            net.convolve(wide, window, stride, groups=wide)
            net.activate(activation)
            net.convolve(width, 1)
            if stride == 1:
                net.add("Add", net.x, before)
    net.classify()


def encoder(net: Network) -> None:
    heads, tokens = net.choose([2, 4, 6, 8]), net.choose([16, 50, 128, 197, 384])
    width = heads * net.choose([32, 64])
    net.shape, net.width = [1, tokens, width], width

    def project(x: str, order: list[int]) -> str:
        net.x = x
        split = net.add("Reshape", net.multiply(width), [1, tokens, heads, -1])
        return net.add("Transpose", split, perm=order)

    for _ in range(net.choose([2, 3, 4])):
        before, x = net.x, net.normalise()
        scores = net.add("MatMul", project(x, [0, 2, 1, 3]), project(x, [0, 2, 3, 1]))
        weights = net.add("Softmax", net.add("Mul", scores, np.float32(0.125)))
        net.add("MatMul", weights, project(x, [0, 2, 1, 3]))
        net.add("Reshape", net.add("Transpose", net.x, perm=[0, 2, 1, 3]), net.shape)
        before = net.add("Add", net.multiply(width), before)
        net.normalise()
        net.multiply(4 * width)
        net.activate("Gelu")
        net.add("Add", net.multiply(width), before)


def perceptron(net: Network) -> None:
    net.width = net.choose([128, 500, 784])
    net.shape = [net.choose([1, 4, 32, 256]), net.width]
    activation = net.choose(["Relu", "Tanh", "Gelu"])
    for _ in range(net.choose([3, 5, 8])):
        net.multiply(net.choose([256, 512, 1000, 2048]))
        net.activate(activation)


FAMILIES = (plain, residual, inverted, encoder, perceptron)


def draw_network(seed: int) -> tuple[str, onnx.ModelProto, dict[str, NDArray[np.float32]]]:
    net, family = Network(seed), FAMILIES[seed % len(FAMILIES)]
    family(net)
    x = np.random.default_rng(seed).standard_normal(net.shape, np.float32)
    return family.__name__, net.finish(), {"x": x}

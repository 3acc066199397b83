"""Small float networks to quantise, and measures of the result."""

import re

import numpy as np
import onnx
from onnx import numpy_helper
from onnx_support import parse


def with_weights(text, weights):
    """A model whose nodes are named after their results."""
    model = parse(text)
    del model.opset_import[1]
    for node in model.graph.node:
        node.name = node.output[0]
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()
    )
    return model


def make_weights(**shapes):
    rng = np.random.default_rng(0)
    return {
        name: np.float32(rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]) + 8))
        for name, shape in shapes.items()
    }


def linear(weight):
    depth, columns = weight.shape
    element = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(weight.dtype))
    text = f"""g ({element.lower()}[rows, {depth}] x) => ({element.lower()}[rows, {columns}] y) {{
        y = MatMul (x, w)
    }}"""
    return with_weights(text, {"w": weight})


def convolutional(seed=1):
    """A stem, a pooling, a residual block with a depthwise layer, and a classifier; and a feed."""
    weights = make_weights(
        w0=(16, 3, 3, 3), b0=(16,), w1=(24, 16, 3, 3), b1=(24,), w2=(24, 1, 3, 3),
        w3=(16, 24, 1, 1), b3=(16,), w4=(8, 16, 1, 1), w5=(10, 24), b5=(10,),
    )  # fmt: skip
    text = """g (float[n, 3, 18, 18] x) => (float[n, 10] y) {
        stem = Conv <pads = [1, 1, 1, 1]> (x, w0, b0)
        rectified = Relu (stem)
        pooled = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (rectified)
        wide = Conv <pads = [1, 1, 1, 1]> (pooled, w1, b1)
        depthwise = Conv <pads = [1, 1, 1, 1], group = 24> (wide, w2)
        active = Relu (depthwise)
        narrow = Conv (active, w3, b3)
        sum = Add (narrow, pooled)
        block = Relu (sum)
        branch = Conv (block, w4)
        joined = Concat <axis = 1> (block, branch)
        mean = GlobalAveragePool (joined)
        flat = Flatten (mean)
        y = Gemm <transB = 1> (flat, w5, b5)
    }"""
    x = np.random.default_rng(seed).standard_normal((2, 3, 18, 18), np.float32)
    return with_weights(text, weights), {"x": x}


def transformer(seed=1):
    """An embedding, attention and a feed-forward layer; and a feed."""
    square, row = (32, 32), (32,)
    weights = make_weights(
        table=(50, 32), gain=row, wq=square, bq=row, wk=square, bk=row, wv=square, bv=row,
        up=(32, 72), down=(72, 32),
    )  # fmt: skip
    weights |= {"heads": np.int64([0, 0, 2, 16]), "merged": np.int64([0, 0, 32])}
    projections = "\n".join(
        f"""{p}0 = MatMul (x, w{p})
            {p}1 = Add (b{p}, {p}0)
            {p}2 = Reshape ({p}1, heads)
            {p} = Transpose <perm = {order}> ({p}2)"""
        for p, order in [("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])]
    )
    text = f"""g (int64[b, n] ids) => (float[b, n, 32] y) {{
        embedded = Gather (table, ids)
        x = LayerNormalization (embedded, gain)
        {projections}
        scores = MatMul (q, k)
        shares = Softmax (scores)
        mixed = MatMul (shares, v)
        tokens = Transpose <perm = [0, 2, 1, 3]> (mixed)
        attended = Reshape (tokens, merged)
        hidden = MatMul (attended, up)
        active = Gelu (hidden)
        change = MatMul (active, down)
        y = Add (change, x)
    }}"""
    return with_weights(text, weights), {"ids": np.random.default_rng(seed).integers(0, 50, (2, 9))}


def get_error(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(np.float64(expected))


def count_kernels(model, *ops):
    """The launches whose main op is one of `ops`."""
    general = [kernel.name for kernel in model.kernels if "_rows" not in kernel.name]
    return sum(bool(re.match(rf"({'|'.join(ops)})(_|$)", name)) for name in general)

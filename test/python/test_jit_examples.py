"""The kernels in examples/kernels, against NumPy."""

import numpy as np
import pytest
from jit_support import draw, each_device  # noqa: F401

from examples.kernels.attention import attention
from examples.kernels.layer_norm import layer_norm, layer_norm_backward
from examples.kernels.matmul import matmul
from examples.kernels.softmax import softmax
from examples.kernels.ternary_matmul import pack, ternary_matmul
from examples.kernels.vector_add import add


def normalise(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("size", [0, 1, 1024, 2500])
def test_vector_add(size):
    x, y = draw(2, size)
    np.testing.assert_array_equal(add(x, y), x + y)


@pytest.mark.parametrize("shape", [(5, 1), (3, 7), (70, 781), (0, 7)])
def test_softmax(shape):
    x = draw(*shape)
    np.testing.assert_allclose(softmax(x), normalise(x.astype(np.float64)), rtol=2e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("order", ["CC", "FF"])
def test_matmul(order, dtype):
    for m, k, n in [(128, 64, 64), (130, 70, 67), (3, 2, 5)]:
        a = np.asarray(draw(m, k, dtype=np.int8) // 10, dtype, order[0])
        b = np.asarray(draw(k, n, dtype=np.int8) // 10, dtype, order[1])
        np.testing.assert_array_equal(matmul(a, b), a @ b)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float16, 2e-3)])
def test_attention(dtype, tolerance):
    q, k, v = draw(3, 2, 150, 32, dtype=dtype)
    scores = q.astype(np.float64) @ k.swapaxes(1, 2) / 32**0.5
    expected = normalise(np.where(np.tri(150), scores, -np.inf)) @ v
    np.testing.assert_allclose(attention(q, k, v), expected, atol=tolerance)


@pytest.mark.parametrize("shape", [(3, 7), (130, 200)])
def test_layer_norm(shape):
    (x, dy), (gain, bias) = draw(2, *shape), draw(2, shape[1])

    def standardise(x):
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)

    def differentiate(column):
        """By central differences, for all rows at once."""
        step = 1e-6 * (np.arange(shape[1]) == column)
        return ((standardise(x + step) - standardise(x - step)) * gain * dy).sum(1) / 2e-6

    rows = standardise(x.astype(np.float64))
    np.testing.assert_allclose(layer_norm(x, gain, bias), rows * gain + bias, atol=2e-6)
    dx, dgain, dbias = layer_norm_backward(x, gain, dy)
    np.testing.assert_allclose(dx.T, [*map(differentiate, range(shape[1]))], atol=4e-6)
    np.testing.assert_allclose([dgain, dbias], [(dy * rows).sum(0), dy.sum(0, float)], atol=2e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_ternary_matmul(dtype):
    for m, k, n in [(3, 5, 2), (70, 301, 130)]:
        x = (draw(m, k, dtype=np.int8) // 10).astype(dtype)
        weights = draw(k, n, dtype=np.int8) % 3 - 1
        assert pack(weights).nbytes == -(-k // 4) * n
        np.testing.assert_array_equal(ternary_matmul(x, pack(weights)), x @ weights)

"""Tensors that cross by DLPack on the host. cuda_cases.py has those on a GPU."""

import gc
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from mlir_support import compile_text

import kiln
from kiln._inputs import as_input


class Foreign:
    """A tensor of a library that NumPy does not know."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def reverse(type):
    return compile_text(f"""
    func.func @main(%x: tensor<?x3x{type}> {{kiln.name = "x"}}) -> tensor<3x?x{type}> {{
      %y = kiln.transpose %x [1, 0] : (tensor<?x3x{type}>) -> tensor<3x?x{type}>
      return %y : tensor<3x?x{type}>
    }}""")


@pytest.mark.parametrize(
    ("type", "dtype"),
    [("f32", "f4"), ("f16", "f2"), ("f64", "f8"), ("i64", "i8"), ("ui8", "u1"), ("i1", "?")],
)
def test_any_layout_of_any_type(type, dtype):
    model, x = reverse(type), (np.arange(36) % 5).astype(dtype).reshape(6, 6)
    frozen = x[:, :3].copy()
    frozen.flags.writeable = False
    for view in (x.reshape(12, 3), x[:, ::2], x[:3].T, x[::-1, :3], x[:0, :3], frozen):
        y = model(Foreign(view))
        assert y.dtype == x.dtype
        np.testing.assert_array_equal(y, view.T)


def test_nothing_is_copied_in_or_out():
    model, x = reverse("f32"), np.ones((1 << 18, 3), np.float32)
    assert np.shares_memory(as_input("x", Foreign(x))[2], x)
    tracemalloc.start()
    y = model(Foreign(x))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10
    assert np.shares_memory(np.from_dlpack(Foreign(y)), y)


def test_bfloat16_goes_out_and_comes_back():
    model, x = reverse("bf16"), np.arange(9).astype(ml_dtypes.bfloat16).reshape(3, 3)
    y = model(x)
    assert np.shares_memory(as_input("x", Foreign(y))[2], y)
    lent = Foreign(y)
    del y
    gc.collect()
    np.testing.assert_array_equal(model(lent), x)
    np.testing.assert_array_equal(np.from_dlpack(model(x).astype(np.float32)), x.T)


def test_refusals_name_the_input():
    model = reverse("f32")
    with pytest.raises(kiln.Error, match="'x' has type f64, but the model takes f32"):
        model(Foreign(np.zeros((1, 3))))
    with pytest.raises(kiln.Error, match=r"'x' has elements of DLPack's type \(5, 64\)"):
        model(Foreign(np.zeros((1, 3), np.complex64)))
    with pytest.raises(kiln.Error, match="'x' refuses to be exported"):
        model(Foreign(np.zeros((1, 3), ">f4")))


def test_a_tensor_that_cannot_be_exported_is_read_as_an_array():
    class Swapped(Foreign):
        def __array__(self, dtype=None, copy=None):
            return x

    x = np.arange(3, dtype=">f4").reshape(1, 3)
    np.testing.assert_array_equal(reverse("f32")(Swapped(x)), x.T)

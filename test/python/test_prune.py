"""`kiln.prune`, and that its models compute what their dense forms do."""

import numpy as np
import pytest
from onnx import numpy_helper
from onnx_support import assert_matches_reference, floats
from quantization_support import convolutional, linear

import kiln


def test_two_of_four_inputs_stay():
    weight = np.float32([[1, -4, 3, 2, 5, 0.5, -6], [2, 2, 2, 9, 1, 3, 2]])
    pruned = kiln.prune(weight, "2:4")
    np.testing.assert_array_equal(pruned[0], [0, -4, 3, 0, 5, 0, -6])
    assert np.count_nonzero(pruned[1, :4]) == 2
    filters = kiln.prune(floats(5, 8, 3, 3), "2:4")
    assert (np.count_nonzero(filters.reshape(5, 2, 4, 9), axis=2) == 2).all()


def test_the_weakest_blocks_go():
    weight = floats(40, 20)
    pruned = kiln.prune(weight, "block", sparsity=0.8, block=(16, 2))
    blocks = [np.s_[i : i + 16, j : j + 2] for i in range(0, 40, 16) for j in range(0, 20, 2)]
    blocks.sort(key=lambda block: np.mean(weight[block] ** 2))
    assert not any(pruned[block].any() for block in blocks[:24])
    assert all((pruned[block] == weight[block]).all() for block in blocks[24:])


def test_matmul_weights_have_their_inputs_first():
    weight = floats(24, 32)
    (pruned,) = kiln.prune(linear(weight), "2:4").graph.initializer
    np.testing.assert_array_equal(numpy_helper.to_array(pruned).T, kiln.prune(weight.T, "2:4"))


def test_pruned_networks_run():
    source, feed = convolutional()
    pruned = kiln.prune(source, "block", sparsity=0.75)
    zeros = {x.name: np.mean(numpy_helper.to_array(x) == 0) for x in pruned.graph.initializer}
    assert (zeros["w3"], zeros["w5"], zeros["w2"], zeros["b0"]) == (0.75, 0.75, 0, 0)
    assert_matches_reference(pruned, [feed], opt_level=2)


@pytest.mark.parametrize(
    ("source", "pattern", "options", "message"),
    [
        (floats(4, 4), "1:4", {}, "not '1:4'"),
        (floats(4, 4), "2:4", {"sparsity": 0.8}, "has a sparsity of 0.5"),
        (floats(4, 4), "block", {}, "sparsity must be a number"),
        (floats(4, 4), "block", {"sparsity": 0.5, "block": (0, 1)}, "two positive sizes"),
        (floats(4), "2:4", {}, "two or more dimensions"),
    ],
)
def test_bad_arguments(source, pattern, options, message):
    with pytest.raises(kiln.Error, match=message):
        kiln.prune(source, pattern, **options)

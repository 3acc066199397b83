"""A fixed sample of random graphs. docs/development.md says how to run more."""

import argparse

import numpy as np
import pytest
from random_graphs.agreement import find_mismatch
from random_graphs.runner import check_all
from random_graphs.steps import generate

import kiln

BATCH = 40


@pytest.mark.parametrize("first", range(0, 4 * BATCH, BATCH))
def test_builds_agree_with_each_other_and_onnx_runtime(first):
    options = argparse.Namespace(target="native", save=None)
    results = dict(check_all(range(first, first + BATCH), options))
    assert results == dict.fromkeys(range(first, first + BATCH))


def test_a_seed_always_gives_the_same_graph():
    assert generate(7).finish() == generate(7).finish() != generate(8).finish()


def test_an_error_of_one_part_in_a_thousand_is_found(monkeypatch):
    graphs = (generate(seed) for seed in range(100))
    graph = next(g for g in graphs if g.pool[-1].dtype == np.float32 and not g.pool[-1].exact)
    name, run = graph.pool[-1].name, kiln.Model.run

    def run_slightly_wrong(model, feed):
        outputs = run(model, feed)
        return outputs | {name: outputs[name] * np.float32(1.001)}

    monkeypatch.setattr(kiln.Model, "run", run_slightly_wrong)
    assert find_mismatch(graph, graph.finish()).startswith(name)

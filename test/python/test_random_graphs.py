"""A fixed sample of random graphs. docs/development.md says how to run more."""

import argparse

import numpy as np
import pytest
from random_graphs.agreement import compare, find_mismatch
from random_graphs.graph import F32, Graph, fixed
from random_graphs.reference import Reference
from random_graphs.runner import check_all
from random_graphs.steps import generate

import kiln

BATCH = 40


@pytest.mark.parametrize("first", range(0, 4 * BATCH, BATCH))
def test_builds_agree_with_the_reference(first):
    options = argparse.Namespace(target="native", save=None)
    results = dict(check_all(range(first, first + BATCH), options))
    assert results == dict.fromkeys(range(first, first + BATCH))


# Attention: values near the limit, infinities under a causal mask, a repeated last query.
@pytest.mark.parametrize("seed", [2991, 2285, 941])
def test_seeds_that_found_faults(seed):
    graph = generate(seed)
    assert find_mismatch(graph, graph.finish()) is None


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


def test_inputs_hold_outliers_infinities_and_nan():
    feeds = [feed for seed in range(40) for feed in generate(seed).extreme_feeds]
    values = np.concatenate([x.ravel() for feed in feeds for x in feed.values()], dtype=np.float32)
    assert np.isin(np.float32([-9999, 1e6, -3.4e38, np.inf, -np.inf]), values).all()
    assert np.isnan(values).any()


@pytest.mark.parametrize("extreme", [1e6, -3.4e38, np.inf, np.nan])
def test_an_extreme_value_excuses_no_other(extreme):
    graph = Graph(0)
    weight = graph.constant([[[0.125, 0.0625]]], F32)
    x = graph.input(F32, [fixed(1), fixed(1), fixed(4)])
    geometry = {"kernel_shape": [2], "strides": [1], "dilations": [1], "pads": [0, 0], "group": 1}
    y = graph.op("Conv", x, weight, shape=[fixed(1), fixed(1), fixed(3)], **geometry)
    reference = Reference(graph, {x.name: np.float32([[[extreme, 8, 16, 32]]])})

    def is_accepted(*values):
        return compare(reference, y, np.float32([[values]])) is None

    first = extreme / 8 + 0.5
    assert is_accepted(first, 2, 4)
    assert not is_accepted(first, 2.001, 4)
    assert not is_accepted(first, np.nan, 4)
    assert not is_accepted(0.5, 2, 4)

"""`kiln.check`, `kiln.profile` and `kiln.tune` on modules, functions and programs."""

import json
from collections import OrderedDict

import pytest
import torch
from torch import nn

import kiln


def make_layers():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).eval()


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))
        self.last = torch.ones(3)

    def forward(self, x, scale=1.0):
        self.total += x
        before, self.last = self.last, x * 2
        x.mul_(3)
        return {"sum": self.total * scale + before, "rows": x.shape[0], "z": torch.complex(x, -x)}


def test_a_module_is_checked_against_pytorch():
    module, x = make_layers(), torch.randn(5, 16)
    assert kiln.check(module, x)
    assert kiln.check(module, {"input": x}, opt_level=0, shapes={"input": ("rows", 16)})
    assert kiln.check(torch.export.export(module, (x,)))
    assert kiln.check(module.bfloat16(), x.bfloat16())


def test_a_mismatch_names_its_node():
    module = nn.Sequential(OrderedDict(before=nn.ReLU(), squash=nn.Tanh(), after=nn.ReLU())).eval()
    report = kiln.check(module, torch.randn(500), rtol=0, atol=0)
    assert not report
    assert "does not match PyTorch" in str(report)
    assert "squash" in report.first_node


def test_what_only_tracing_changes_is_found():
    def two_faced(x):
        return x + (1 if torch.compiler.is_exporting() else 2)

    x = torch.randn(4)
    report = kiln.check(two_faced, x)
    assert (report.matches, report.first_node) == (False, None)
    assert "optimisation is not the cause" in str(report)
    assert kiln.check(two_faced, x, expect=x + 1)


def test_a_check_changes_no_state_and_no_input():
    module, x = Counter().eval(), torch.arange(3.0)
    report = kiln.check(module, {"x": x, "scale": 2.0})
    assert report
    assert [output.name for output in report.outputs] == ["sum", "z", "x'"]
    assert module.total.tolist() == module.last.tolist() == [1, 1, 1]
    assert x.tolist() == [0, 1, 2]


def test_a_check_changes_no_state_of_a_program():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(3))

        def forward(self, x, *, y):
            return self.total.add_(x) * y

    program = torch.export.export(Sum(), (torch.randn(3),), {"y": torch.randn(3)})
    assert kiln.check(program)
    assert program.state_dict["total"].tolist() == [1, 1, 1]


def test_random_numbers_are_checked_against_the_plain_path():
    assert kiln.check(lambda x: x + torch.rand_like(x), torch.randn(9))


def test_a_module_and_its_model_are_profiled():
    module, x = make_layers(), torch.randn(5, 16)
    for given in (module, kiln.compile(module, (x,))):
        report = kiln.profile(given, (x,), threads=1)
        assert (report.model, report.operators[0].name) == ("Sequential", "matmul")
        assert report.total.flops >= 2 * 5 * (16 * 32 + 32 * 4)


def test_tuning_serves_a_later_compile_of_the_module(tmp_path):
    module, x, path = nn.Linear(48, 48).eval(), torch.randn(20, 48), tmp_path / "records.jsonl"
    assert kiln.tune(module, x, budget=0.001, threads=1, tuning=path).tried > 0
    odd = "#kiln.schedule<contraction, tile = [1, 16], task = [7, 32], unroll = 3>"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"schedule": odd}) + "\n")
    assert odd in [kernel.schedule for kernel in kiln.compile(module, x, tuning=path).kernels]


def test_a_module_needs_inputs():
    with pytest.raises(kiln.Error, match="needs example_inputs"):
        kiln.profile(make_layers())

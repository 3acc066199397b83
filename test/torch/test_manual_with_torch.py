"""The commands and Python in the docs that need PyTorch, with tiny models as stand-ins."""

from collections import namedtuple

import manual
import pytest
import torch
from test_llm import save_llama
from torch import nn

import kiln

RUNS = manual.list_runs(with_torch=True)
Output = namedtuple("Output", "logits")


class Text(nn.Embedding):
    def forward(self, input_ids):
        return Output(super().forward(input_ids).tanh())


class Dense(nn.Linear):
    def forward(self, x):
        return super().forward(x)


@pytest.fixture(autouse=True)
def among_stand_ins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    manual.write_stand_ins()


@pytest.mark.parametrize("page", RUNS)
def test_page(page):
    if page == "llm.md":
        # A folder takes the place of the hub's model of the same name.
        save_llama("HuggingFaceTB/SmolLM2-135M-Instruct", vocab_size=10_000, num_hidden_layers=1)
    rows = torch.randn(4, 16)
    names = {"kiln": kiln, "onnx_model": manual.make_classifier()[0]}
    names |= {"ids": torch.randint(9, (2, 5)), "example": (rows,), "batches": [rows]}
    names["module"] = (Text(9, 16) if page == "pytorch.md" else Dense(16, 16)).eval()
    manual.run_snippets(RUNS[page], names)


@pytest.mark.parametrize("script", ["bitlinear", "chat", "custom_op", "search"])
def test_the_help_of_each_example_has_one(script):
    assert "example: ./dev python" in manual.run_command(f"python -m examples.{script} --help")


def test_the_search_prints_its_best_and_plots_all(tmp_path):
    plot = tmp_path / "search.png"
    printed = manual.run_command(
        f"python -m examples.search --trials 2 --samples 256 --plot {plot}"
    )
    assert "'bits':" in printed
    assert plot.read_bytes().startswith(b"\x89PNG")

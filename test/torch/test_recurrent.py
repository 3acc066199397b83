"""Recurrent layers, as loops of any length."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from torch_support import ROUTES, assert_same, build, check

import kiln

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with proj", "ignore:The tensor attributes")


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 6, 2, batch_first=True, bidirectional=True, proj_size=3, dropout=0.5)
        self.gru = nn.GRU(5, 7, bidirectional=True)
        self.relu = nn.RNN(5, 7, nonlinearity="relu", bias=False)
        self.tanh = nn.RNN(5, 7)
        self.cells = nn.ModuleList([nn.LSTMCell(5, 7), nn.GRUCell(5, 7), nn.RNNCell(5, 7)])

    def forward(self, x, h):
        unbatched = self.tanh(x[:, 0], h[:1, 0])
        cells = self.cells[0](x[0], (h[0], h[1])), self.cells[1](x[0], h[0]), self.cells[2](x[0])
        return self.lstm(x), self.gru(x, h), self.relu(x), unbatched, cells


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4)

    def forward(self, x, lengths):
        packed, _ = self.lstm(rnn.pack_padded_sequence(x, lengths))
        return rnn.pad_packed_sequence(packed)[0]


@pytest.mark.parametrize("route", ROUTES)
def test_layers_and_cells(route):
    options = {"fullgraph": True} if route == "torch.compile" else {}
    module, inputs = Layers().eval(), (torch.randn(200, 3, 5), torch.randn(2, 3, 7))
    with torch.no_grad():
        assert_same(build(route, module, inputs, **options)(*inputs), module(*inputs))


@pytest.mark.parametrize(
    "options", [{}, {"opt_level": 0}, {"target": "sm_80", "device": "emulator"}], ids=str
)
def test_any_length_and_batch(options):
    module = nn.LSTM(3, 4, batch_first=True, bidirectional=True)
    shapes = {"input": ("batch", "steps", 3)}
    model = kiln.compile(module, torch.ones(2, 5, 3), shapes=shapes, **options)
    for size in [(1, 1), (3, 40), (0, 2)]:
        x = torch.randn(*size, 3)
        with torch.no_grad():
            assert_same(model(x), module(x))


def test_dynamo_traces_once_for_all_lengths():
    module = nn.GRU(3, 4)
    compiled = build("torch.compile", module, (), dynamic=True, fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True), torch.no_grad():
        for steps in (5, 300):
            x = torch.randn(steps, 2, 3)
            assert_same(compiled(x), module(x))


def test_other_backends_are_left_alone():
    module, x = nn.GRU(3, 4), torch.randn(1, 2, 3)
    check(module, x, route="torch.compile")
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN"):
        torch.compile(lambda x: module(x), backend="eager", fullgraph=True)(x)


def test_exported_program():
    module, x = nn.GRU(3, 4, 2), torch.randn(6, 2, 3)
    with torch.no_grad():
        assert_same(kiln.compile(torch.export.export(module, (x,)))(x), module(x))


def test_packed_sequences():
    inputs = torch.randn(5, 2, 3), torch.tensor([5, 2])
    with pytest.raises(kiln.Error, match="cannot trace a PackedSequence; pass the padded batch"):
        kiln.compile(Packed(), inputs)
    check(Packed(), *inputs, route="torch.compile")

"""RNN, GRU and LSTM. Each direction of each layer is traced as one operator, and becomes a loop."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any, NoReturn

import torch

from kiln._torch import nodes
from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context, lowers
from kiln._torch.overrides import OVERRIDES
from kiln._torch.types import UnsupportedError, type_of

_LAYERS = {"tanh": "rnn_tanh", "relu": "rnn_relu", "gru": "gru", "lstm": "lstm"}


def _run_in_eager(
    cell: str,
    x: torch.Tensor,
    states: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    reverse: bool,
) -> list[torch.Tensor]:
    """The hidden state of every step, and then the last states. It runs only in checks."""
    first = [state[None] for state in states]
    layer = getattr(torch, _LAYERS[cell])
    options = (has_biases, 1, 0.0, False, False, False)
    y, *last = layer(
        x.flip(0) if reverse else x, first if cell == "lstm" else first[0], weights, *options
    )
    return [y.flip(0) if reverse else y, *(state[0].clone() for state in last)]


def _describe(_: str, x: torch.Tensor, states: Sequence[torch.Tensor], *rest: Any) -> list[Any]:
    torch._check(x.shape[0] > 0, lambda: "the sequence must have at least one step")
    shapes = [(*x.shape[:2], states[0].shape[1]), *(state.shape for state in states)]
    return [x.new_empty(shape) for shape in shapes]


_recur = torch.library.custom_op("kiln::recurrence", _run_in_eager, mutates_args=())
_recur.register_fake(_describe)


@lowers("kiln::recurrence")
def _recurrence(
    g: Context,
    cell: str,
    x: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    reverse: bool,
) -> list[Tensor]:
    weight, recurrence, *rest = weights
    biases, projection = (rest[:2], rest[2:]) if has_biases else ([None, None], rest)
    operands = [x, weight, recurrence, states, *biases, projection]
    types = map(type_of, nodes.example(g.node))
    return g.op("composite.recurrence", operands, types, cell=cell, reverse=reverse)


def _stack_layers(
    cell: str,
    x: torch.Tensor,
    first: Any,
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    first = first if cell == "lstm" else [first]
    directions = (False, True) if bidirectional else (False,)
    remaining, each = iter(weights), len(weights) // (layers * len(directions))
    last: list[list[torch.Tensor]] = []
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        if layer and dropout and train:
            x = torch.dropout(x, dropout, train)
        outputs = []
        for reverse in directions:
            states, own = [state[len(last)] for state in first], list(islice(remaining, each))
            output, *states = _recur(cell, x, states, own, has_biases, reverse)
            outputs.append(output)
            last.append(states)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last, strict=True))


def refuse_packing(*_: Any) -> NoReturn:
    raise UnsupportedError(
        "PyTorch cannot trace a PackedSequence; pass the padded batch, "
        "or compile the file of torch.onnx.export(..., dynamo=False)"
    )


for _cell, _name in _LAYERS.items():
    OVERRIDES[getattr(torch.ops.aten, _name).input] = partial(_stack_layers, _cell)

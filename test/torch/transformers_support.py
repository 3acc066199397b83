"""Checks a `transformers` model against eager PyTorch by each of the three routes into Kiln."""

import torch
from torch import nn
from torch.utils import _pytree as pytree

import kiln

ROUTES = ["kiln.compile", "torch.compile", "onnx"]

TEXT = ("batch", "length")
SHAPES = {"input_ids": TEXT, "attention_mask": TEXT, "decoder_input_ids": ("batch", "target")}


def text(model, batch, length):
    """Random tokens, with every sentence but the first padded."""
    lengths = torch.randint(1, length + 1, (batch, 1))
    lengths[0] = length
    inputs = {
        "input_ids": torch.randint(5, model.config.vocab_size - 5, (batch, length)),
        "attention_mask": (torch.arange(length) < lengths).long(),
    }
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(5, 50, (batch, length // 2 + 1))
    return inputs


class Flat(nn.Module):
    """Positional inputs and a flat tuple of outputs, as ONNX has them."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return tensors_of(self.model(**dict(zip(self.names, inputs, strict=True))))


def tensors_of(result):
    return tuple(leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor))


@torch.no_grad()  # With gradients, PyTorch fails to export T5's attention.
def through_onnx(model, example, shapes, path):
    dims = {name: torch.export.Dim(name) for shape in shapes.values() for name in shape}
    dynamic = tuple({i: dims[dim] for i, dim in enumerate(shapes.get(key, ()))} for key in example)
    torch.onnx.export(
        Flat(model, list(example)).eval(),
        tuple(example.values()),
        path,
        input_names=list(example),
        dynamic_shapes=(dynamic,) if shapes else None,
        verbose=False,
    )
    return kiln.compile(path)


def largest_error(route, model, batches, folder):
    """The worst difference in any output, relative to that output's largest value.

    Inputs of text are compiled once for all sizes.
    """
    example = batches[0]
    shapes = {name: shape for name, shape in SHAPES.items() if {name, "input_ids"} <= set(example)}
    if route == "kiln.compile":
        compiled = kiln.compile(model, example, shapes=shapes)
    elif route == "torch.compile":
        options = {"strict": True}
        compiled = torch.compile(model, backend="kiln", dynamic=bool(shapes), options=options)
    else:
        compiled = through_onnx(model, example, shapes, folder / "model.onnx")

    errors = []
    for inputs in batches:
        # Dynamo always compiles again for a size of 1.
        if route == "torch.compile" and inputs is not example and 1 in inputs["input_ids"].shape:
            continue
        stance = "default" if inputs is example else "fail_on_recompile"
        with torch.inference_mode(), torch.compiler.set_stance(stance):
            actual, expected = compiled(**inputs), model(**inputs)
        assert route == "onnx" or type(actual) is type(expected)
        for got, wanted in zip(tensors_of(actual), tensors_of(expected), strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            errors.append((got - wanted).abs().max() / wanted.abs().max())
    return torch.stack(errors).max().item()

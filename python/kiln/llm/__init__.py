"""Generates text with a causal language model of `transformers`.

model = kiln.llm.compile("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="w8")
print(model.generate("Why is the sky blue?"))
model.save("smol.kiln")
"""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kiln._errors import Error
from kiln._files import SourceFiles, is_artifact
from kiln._model import Model, StrPath
from kiln._model import load as load_model
from kiln._options import Options
from kiln.llm._batching import Limits, Status, check_count
from kiln.llm._model import LanguageModel

if TYPE_CHECKING:
    import torch

__all__ = ["LanguageModel", "Status", "compile", "load"]


def compile(
    source: "StrPath | torch.nn.Module",
    *,
    tokenizer: object = None,
    context_length: int | None = None,
    cache_dtype: str | None = None,
    cache_tokens: int | None = None,
    step_tokens: int | None = None,
    max_sequences: int | None = None,
    **options: Any,
) -> LanguageModel:
    """Compiles a model of the Hugging Face hub by its name, one in a folder, or a module.

    A name or a folder brings its own tokenizer, and a module needs `tokenizer` to take text.
    `context_length` lowers the model's own limit. `cache_dtype` is "f32" or "f16", and is "f16"
    by default only with `quantize`. The other named options are those of `load`, and the rest are
    those of `kiln.compile`, such as `quantize`, `target`, `device` and `threads`.
    """
    if unknown := [name for name in options if name not in Options.__dataclass_fields__]:
        raise Error(f"kiln.llm.compile has no option '{unknown[0]}'")
    chosen = Options(**options)
    if chosen.calibration is not None or chosen.max_error is not None:
        raise Error("a language model takes neither calibration nor max_error")
    limits = Limits(cache_tokens, step_tokens, max_sequences)
    check_count("context_length", context_length)
    if cache_dtype is None:
        cache_dtype = "f16" if chosen.quantize else "f32"
    if cache_dtype not in ("f32", "f16"):
        raise Error(f"cache_dtype must be 'f32' or 'f16', not {cache_dtype!r}")
    if not (find_spec("torch") and find_spec("transformers")):
        raise Error("compiling a language model needs the torch and transformers packages")
    from kiln._torch import language_model

    exported = language_model.export(source, tokenizer, context_length, cache_dtype)
    with chosen.compile(exported) as fd:
        model = Model(fd, exported.name, chosen.device, chosen.threads, None)
    if isinstance(source, str | os.PathLike):
        files = [path for path in Path(source).absolute().glob("*") if not is_artifact(path)]
        model._sources = SourceFiles(files)
    return LanguageModel(model, exported.name, limits)


def load(
    path: StrPath,
    *,
    device: str | None = None,
    threads: int | None = None,
    cache_tokens: int | None = None,
    step_tokens: int | None = None,
    max_sequences: int | None = None,
    mmap: bool = False,
) -> LanguageModel:
    """Loads what `LanguageModel.save` wrote, without PyTorch. Load only files that you trust.

    `cache_tokens` is what the cache holds for all sequences, `step_tokens` the most tokens in one
    run of the model, and `max_sequences` the most sequences that run together. The other options
    are those of `kiln.load`.
    """
    limits = Limits(cache_tokens, step_tokens, max_sequences)
    model = load_model(path, device=device, threads=threads, mmap=mmap)
    return LanguageModel(model, os.fspath(path), limits)

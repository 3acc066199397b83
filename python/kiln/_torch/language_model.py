"""Exports one step of a `transformers` causal language model, with no code for its architecture.

The tokens of a step go in as a batch of sequences of length 1, so nothing in the model can relate
them but its attention, and `transformers` lets that be replaced. A trial run shows each layer's
mask, and checks that the model still computes the same.
"""

import copy
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from kiln._errors import Error
from kiln._options import Source
from kiln._torch.export import Trace, trace_module
from kiln._torch.module import import_function
from kiln._torch.paged import BLOCK_TOKENS
from kiln._torch.types import UnsupportedError

_SHAPES = {
    "tokens": ("tokens",),
    "positions": ("tokens",),
    "sequences": ("tokens",),
    "table": ("sequences", "columns"),
    "sampled": ("rows",),
}

_UNSUPPORTED_ARGUMENTS = {
    "position_bias": "adds a bias to its scores",
    "alibi": "adds a bias to its scores",
    "s_aux": "has sinks",
    "sinks": "has sinks",
    "indices": "selects its keys",
    "block_indices": "selects its keys",
}

_CROSS_ATTENTION = (".encoder_attn", ".crossattention", ".cross_attention")
_ENCODER_DECODER = (
    "an encoder-decoder model, which kiln.llm cannot generate from; "
    "give a decoder-only model, or use kiln.compile for one pass of this one"
)


def export(source: Any, tokenizer: Any, context_length: int | None, cache_dtype: str) -> Source:
    is_path = isinstance(source, str | os.PathLike)
    name = os.fspath(source) if is_path else type(source).__name__
    try:
        module = _load(name) if is_path else source
        _check_kind(module)
        tokenizer = tokenizer or (_load_tokenizer(name) if is_path else None)
        context_length = _choose_context(module, context_length)
        properties = {
            "context_length": str(context_length),
            "block_tokens": str(BLOCK_TOKENS),
            "end_tokens": " ".join(map(str, _find_end_tokens(module))),
            **_describe_tokenizer(tokenizer),
        }
        cache = torch.float16 if cache_dtype == "f16" else torch.float32
        trace = _trace_step(_prepare(module), context_length, cache)
        exported = import_function(trace, {f"llm.{key}": text for key, text in properties.items()})
    except UnsupportedError as error:
        raise Error(f"{name}: error: {error}") from None
    return exported._replace(name=name)


# The model and its tokenizer


def _load(name: str) -> Any:
    try:
        # Given an encoder-decoder model, this class would load the decoder alone.
        _check_has_no_encoder(transformers.AutoConfig.from_pretrained(name))
        module, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
    except UnsupportedError:
        raise
    except Exception as error:
        reason = str(error).strip().split("\n")[0]
        raise Error(f"{name}: error: transformers cannot load it: {reason}") from None
    if missing := sorted(report["missing_keys"]):
        raise UnsupportedError(
            f"its files lack '{missing[0]}', which would be random; "
            "give a checkpoint of the whole language model"
        )
    return module


def _load_tokenizer(name: str) -> Any:
    """None for a model that comes without one, and so takes only tokens."""
    files = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
    if not any(_has_file(name, file) for file in files):
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except Exception as error:
        reason = str(error).strip().split("\n")[0]
        raise Error(f"{name}: error: transformers cannot load its tokenizer: {reason}") from None


def _has_file(name: str, file: str) -> bool:
    try:
        return transformers.utils.cached_file(name, file) is not None
    except OSError:
        return False


def _describe_tokenizer(tokenizer: Any) -> dict[str, str]:
    if tokenizer is None:
        return {}
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UnsupportedError("the tokenizer must be one that the tokenizers package backs")
    properties = {
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "special_tokens": json.dumps(tokenizer.special_tokens_map),
    }
    if tokenizer.chat_template:
        properties["chat_template"] = tokenizer.get_chat_template()
    return properties


def _check_kind(module: Any) -> None:
    is_model = isinstance(module, transformers.PreTrainedModel)
    if is_model:
        _check_has_no_encoder(module.config)
    if not is_model or not module.get_output_embeddings():
        raise UnsupportedError("give a causal language model of transformers, its name or folder")
    if any(name.endswith(_CROSS_ATTENTION) for name, _ in module.named_modules()):
        raise UnsupportedError(f"it is the decoder of {_ENCODER_DECODER}")


def _check_has_no_encoder(config: Any) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise UnsupportedError(f"it is {_ENCODER_DECODER}")


def _choose_context(module: Any, wanted: int | None) -> int:
    limit = getattr(module.config.get_text_config(), "max_position_embeddings", None)
    if not limit and not wanted:
        raise UnsupportedError("its configuration has no context length; give context_length")
    if limit and wanted and wanted > limit:
        raise UnsupportedError(f"context_length is {wanted}, but the model's own is {limit}")
    return int(wanted or limit or 0)


def _find_end_tokens(module: Any) -> list[int]:
    tokens = getattr(getattr(module, "generation_config", module.config), "eos_token_id", None)
    return [] if tokens is None else torch.as_tensor(tokens).flatten().tolist()


def _prepare(module: Any) -> Any:
    """A copy that may be changed. It shares the weights that are f32 and on the CPU already."""
    weights = {id(weight): copy.copy(weight) for weight in module.parameters()}
    return copy.deepcopy(module, weights).to("cpu", torch.float32).eval()


# One step


class _Mask(torch.Tensor):
    """Takes the place of a mask in the trial run, and says how far back a query sees."""

    window: int | None


@dataclass
class _Attention:
    """The attention function of every layer. A layer is known by the order of its call."""

    context_length: int
    cache: torch.dtype
    windows: list[int | None] = field(default_factory=list)
    is_trial: bool = True
    calls: int = 0
    places: tuple[torch.Tensor, ...] = ()

    def make_mask(self, mask_function: Callable[..., torch.Tensor], **_: object) -> _Mask | None:
        if not self.is_trial:
            return None
        keys, zero = torch.arange(self.context_length), torch.tensor(0)
        last = self.context_length - 1
        window = int(mask_function(zero, zero, keys[last], keys).sum())
        for query in {0, min(window, last), last // 3, last // 2, last}:
            expected = (keys <= query) & (keys > query - window)
            if not torch.equal(mask_function(zero, zero, keys[query], keys), expected):
                raise UnsupportedError("its mask is neither causal nor a sliding window")
        mask: _Mask = torch.ones(1, 1, 1, 1, dtype=torch.bool).as_subclass(_Mask)
        mask.window = window if window < self.context_length else None
        return mask

    def __call__(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        scaling: float | None = None,
        softcap: float | None = None,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        if self.is_trial:
            self.windows.append(self._find_window(attention_mask, options))
        layer, self.calls = self.calls, self.calls + 1
        scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
        tokens = (x.squeeze(2) for x in (query, key, value))
        result = torch.ops.kiln.paged_attention(
            *tokens, *self.places, layer, self.cache, scale, self.windows[layer], softcap
        )
        return result.unsqueeze(1), None

    @staticmethod
    def _find_window(mask: Any, options: dict[str, Any]) -> int | None:
        for name, reason in _UNSUPPORTED_ARGUMENTS.items():
            if options.get(name) is not None:
                raise UnsupportedError(f"its attention {reason}, which is not supported")
        if not hasattr(mask, "window"):
            raise UnsupportedError("it makes or changes its own attention mask")
        return mask.window  # type: ignore[no-any-return]


class _Step(torch.nn.Module):
    """The entry point that the runtime's generator calls."""

    def __init__(self, model: Any, attention: _Attention) -> None:
        super().__init__()
        self.model, self.attention = model, attention

    def forward(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        sequences: torch.Tensor,
        table: torch.Tensor,
        sampled: torch.Tensor,
    ) -> dict[str, torch.Tensor]:
        self.attention.calls, self.attention.places = 0, (table, sequences, positions)
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, x: x[0].index_select(0, sampled)):
            logits = self.model(
                input_ids=tokens.long()[:, None],
                position_ids=positions.long()[:, None],
                # Without a mask, the library would search the positions for packed sequences.
                attention_mask=torch.ones_like(tokens, dtype=torch.bool)[:, None],
                use_cache=False,
            ).logits
        return {"logits": logits.squeeze(1)}


@contextmanager
def _replace_attention(model: Any, attention: _Attention) -> Iterator[None]:
    name = f"kiln{id(attention)}"
    transformers.AttentionInterface.register(name, attention)
    transformers.AttentionMaskInterface.register(name, attention.make_mask)
    try:
        model.set_attn_implementation(name)
        if model.config._attn_implementation != name:
            raise UnsupportedError("it does not use the attention interface of transformers")
        yield
    finally:
        for interface in (transformers.AttentionInterface, transformers.AttentionMaskInterface):
            del interface._global_mapping[name]


def _trace_step(model: Any, context_length: int, cache: torch.dtype) -> Trace:
    count = min(context_length, 7)
    positions = torch.arange(count, dtype=torch.int32)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    inputs = {
        "tokens": (positions * 37 + 11) % vocabulary,
        "positions": positions,
        "sequences": torch.zeros_like(positions),
        "table": torch.zeros(2, 3, dtype=torch.int32),
        "sampled": positions[-5:],
    }
    model.set_attn_implementation("eager")
    with torch.no_grad():
        expected = model(input_ids=inputs["tokens"].long()[None], use_cache=False).logits[0, -5:]

    attention = _Attention(context_length, cache)
    step = _Step(model, attention)
    with _replace_attention(model, attention):
        _try_step(step, inputs, expected)
        attention.is_trial = False
        return trace_module(step, inputs, _SHAPES, type(model).__name__)


def _try_step(step: _Step, inputs: dict[str, torch.Tensor], expected: torch.Tensor) -> None:
    try:
        with torch.no_grad():
            logits = step(**inputs)["logits"]
    except UnsupportedError:
        raise
    except Exception as error:
        raise UnsupportedError(f"it cannot run with paged attention: {error}") from error
    if not expected.isfinite().all():
        raise UnsupportedError("its logits are not finite")
    # The huge logit of a banned token must not set the bound for the others.
    sizes = expected.abs()
    bounds = 1e-3 * sizes.clamp(min=sizes.max().minimum(16 * sizes.median()))
    if logits.shape != expected.shape or not ((logits - expected).abs() <= bounds).all():
        raise UnsupportedError(
            "its logits change when tokens are taken one at a time, so more than causal attention "
            "relates them, as in a recurrent or convolutional layer"
        )

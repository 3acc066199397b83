"""A compiled language model: generating tokens and text, scoring, and saving."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any, Literal, overload

from kiln import _runtime
from kiln._errors import Error
from kiln._model import Kernel, Model, StrPath
from kiln.llm._batching import Batcher, Limits, Sampling, Sequence, Status
from kiln.llm._text import Prompt, Tokenizer

_NEW_TOKENS = 256


class LanguageModel:
    """Comes from `kiln.llm.compile` or `kiln.llm.load`.

    Calls from several threads, and streams that are open at once, share each run of the model.
    """

    def __init__(self, model: Model, name: str, limits: Limits) -> None:
        self._model = model
        try:
            generator = _runtime.Generator(
                model._model.handle(),
                int(limits.cache_tokens or 0),
                int(limits.step_tokens or 0),
                int(limits.max_sequences or 0),
                model._threads,
            )
        except Error as error:
            raise Error(f"{name}: error: {error}") from None
        self._batcher = Batcher(generator)

    @property
    def status(self) -> Status:
        return self._batcher.status()

    @property
    def device(self) -> str:
        return self._model.device

    @property
    def kernels(self) -> list[Kernel]:
        """The launches of one step, in order."""
        return self._model.kernels

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._model._model.property)

    def generate_ids(
        self, prompts: Iterable[Iterable[int]], max_new_tokens: int = _NEW_TOKENS, **sampling: Any
    ) -> list[list[int]]:
        """The new tokens of each prompt, which all run together.

        The likeliest token is taken unless `temperature` is above 0. Then `top_k` and `top_p` cut
        the choice, in that order, and `seed` fixes it: prompt `i` draws from `seed + i`.

        A sequence ends after `max_new_tokens`, when the context is full, or with one of
        `stop_tokens` or of the model's own, which is included. `ignore_eos=True` skips the latter.
        """
        chosen = _choose(max_new_tokens, sampling)
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise Error(f"prompts must be a list of lists of tokens, not {prompts!r:.60}")
        with ExitStack() as stack:
            sequences = [
                stack.enter_context(closing(self._batcher.submit(prompt, chosen, offset=i)))
                for i, prompt in enumerate(prompts)
            ]
            return [[event.token for event in sequence] for sequence in sequences]

    def stream_ids(
        self, prompt: Iterable[int], max_new_tokens: int = _NEW_TOKENS, **sampling: Any
    ) -> Generator[int, None, None]:
        """The same for one prompt, a token at a time. Closing the stream ends the sequence."""
        return _tokens_of(self._batcher.submit(prompt, _choose(max_new_tokens, sampling)))

    @overload
    def generate(
        self, prompt: Prompt, max_new_tokens: int = ..., *, stream: Literal[True], **options: Any
    ) -> Iterator[str]: ...

    @overload
    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int = ...,
        *,
        stream: Literal[False] = ...,
        **options: Any,
    ) -> str: ...

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int = _NEW_TOKENS,
        *,
        stream: bool = False,
        chat: bool | None = None,
        stop_tokens: Iterable[int | str] = (),
        **sampling: Any,
    ) -> str | Iterator[str]:
        """The reply to a text or a list of messages, or with `stream` its pieces as they come.

        A text is one message of the user if the model has a chat template, unless `chat` is False.
        `stop_tokens` may also hold texts. The reply ends before the first stop of either kind. The
        rest is as for `generate_ids`.
        """
        tokenizer = self.tokenizer
        stops, given = tokenizer.read_stops(stop_tokens), tokenizer.encode(prompt, chat)
        tokens = self.stream_ids(given, max_new_tokens, stop_tokens=stops.tokens, **sampling)
        pieces = tokenizer.decode_reply(tokens, given, stops)
        return pieces if stream else "".join(pieces)

    def score(self, tokens: Iterable[int]) -> list[float]:
        """The natural logarithm of the probability of each token but the first."""
        with closing(self._batcher.submit(tokens, Sampling(1), score=True)) as sequence:
            return [event.log_probability for event in sequence]

    def save(self, path: StrPath) -> None:
        """Writes the artifact, with the tokenizer. On failure, an existing file stays as it was."""
        self._model.save(path)

    def __repr__(self) -> str:
        status = self.status
        return (
            f"<kiln.llm.LanguageModel on {self.device}: {status.vocabulary} tokens, "
            f"context of {status.context_length}>"
        )


def _choose(max_new_tokens: int, options: dict[str, Any]) -> Sampling:
    if unknown := [name for name in options if name not in Sampling.__dataclass_fields__]:
        raise Error(f"there is no option '{unknown[0]}' for generating")
    # An iterator would serve only the first prompt.
    if isinstance(stops := options.get("stop_tokens"), Iterator):
        options["stop_tokens"] = list(stops)
    return Sampling(max_new_tokens, **options)


def _tokens_of(sequence: Sequence) -> Generator[int, None, None]:
    with closing(sequence):
        for event in sequence:
            yield event.token

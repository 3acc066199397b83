"""Text to tokens and back, with what an artifact holds and without `transformers`."""

import json
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import datetime
from functools import cached_property
from importlib.util import find_spec
from typing import Any, NamedTuple, NoReturn

from kiln._errors import Error

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages
"""A text, or messages such as `{"role": "user", "content": "Hello"}`."""


class Stops(NamedTuple):
    """A text ends a reply wherever it appears, whichever tokens spell it."""

    tokens: list[int]
    texts: list[str]

    def cut(self, pieces: Iterable[str]) -> Iterator[str]:
        """Holds back what may be the start of a text, until the next piece tells."""
        held = ""
        for piece in pieces:
            held += piece
            if found := [held.index(text) for text in self.texts if text in held]:
                held = held[: min(found)]
                break
            starts = (i for i in range(len(held)) for t in self.texts if t.startswith(held[i:]))
            if end := next(starts, len(held)):
                yield held[:end]
                held = held[end:]
        if held:
            yield held


class Tokenizer:
    def __init__(self, get_property: Callable[[str], str | None]) -> None:
        if (definition := get_property("llm.tokenizer")) is None:
            raise Error("the model was compiled without a tokenizer, so it takes only tokens")
        _require("tokenizers")
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._template_text = get_property("llm.chat_template")
        self._special_tokens = json.loads(get_property("llm.special_tokens") or "{}")

    def encode(self, prompt: Prompt, chat: bool | None = None) -> list[int]:
        """Applies the chat template, by default if there is one."""
        if not isinstance(prompt, str | list | tuple):
            raise Error(f"a prompt must be a text or a list of messages, not {prompt!r:.60}")
        if not prompt:
            raise Error("the prompt is empty; it needs at least 1 token")
        if isinstance(prompt, str) and not (self._template_text if chat is None else chat):
            return list(self._tokenizer.encode(prompt).ids)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return list(self._tokenizer.encode(self._render(messages), add_special_tokens=False).ids)

    def decode(self, tokens: Iterable[int], after: Iterable[int] = ()) -> str:
        """The text that `tokens` add to that of the tokens `after`, without special tokens.

        Many tokenizers drop the space that a text starts with, so a reply needs its prompt.
        """
        tokens, context = list(tokens), list(after)
        before, text = map(self._tokenizer.decode, (context, context + tokens))
        # A byte that is not UTF-8 may spoil the characters before it too.
        return str(text[len(before) :] if text.startswith(before) else self.decode(tokens))

    def decode_stream(self, tokens: Iterable[int], after: Iterable[int] = ()) -> Iterator[str]:
        """Pieces that add up to `decode(tokens, after)`. None ends within a character."""
        context, pending = list(after), []
        for token in tokens:
            pending.append(token)
            text = self.decode(pending, context)
            if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text
                context, pending = pending, []
        if rest := self.decode(pending, context):
            yield rest

    def read_stops(self, stops: Iterable[int | str]) -> Stops:
        if isinstance(stops, str) or not isinstance(stops, Iterable):
            raise Error(f"stop_tokens must be a list, not {stops!r}")
        stops = list(stops)
        texts = [stop for stop in stops if isinstance(stop, str)]
        if "" in texts:
            raise Error("a text in stop_tokens is empty")
        tokens = [stop for stop in stops if not isinstance(stop, str)]
        # A special token never shows in the text. Others are spelled in the vocabulary's own
        # alphabet, where "§" may stand for one byte of "ç".
        for token, added in self._tokenizer.get_added_tokens_decoder().items():
            if added.content in texts and self.decode([token]) != added.content:
                tokens.append(token)
        return Stops(tokens, texts)

    def decode_reply(
        self, tokens: Generator[int, None, None], prompt: Iterable[int], stops: Stops
    ) -> Generator[str, None, None]:
        """The pieces before the first stop. Reaching that closes `tokens`."""
        with closing(tokens):
            shown = (token for token in tokens if token not in stops.tokens)
            yield from stops.cut(self.decode_stream(shown, prompt))

    def _render(self, messages: Messages) -> str:
        if not all(isinstance(m, Mapping) and "role" in m for m in messages):
            raise Error("each message must be a dict with a 'role'; for tokens, use generate_ids")
        template = self._template
        try:
            return str(
                template.render(
                    messages=messages,
                    tools=None,
                    documents=None,
                    add_generation_prompt=True,
                    **self._special_tokens,
                )
            )
        except Exception as error:
            raise Error(f"the chat template refuses the messages: {error}") from None

    @cached_property
    def _template(self) -> Any:
        """With the functions and whitespace rules that `transformers` gives a template."""
        if not self._template_text:
            raise Error("the model has no chat template; give it a text, and not chat=True")
        _require("jinja2")
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda x, **options: json.dumps(
            x, **{"ensure_ascii": False, **options}
        )
        environment.globals["raise_exception"] = refuse
        environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
        # A `generation` block only marks text for training, so any neutral block will do.
        text = re.sub(r"({%[-+]?\s*(?:end)?)generation\b", r"\1with", self._template_text)
        return environment.from_string(text)


def _require(package: str) -> None:
    if not find_spec(package):
        raise Error(f"text needs the {package} package; generate_ids does not")

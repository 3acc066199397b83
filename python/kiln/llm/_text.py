"""Text to tokens and back, with what an artifact holds and without `transformers`."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from importlib.util import find_spec
from typing import Any, NoReturn

from kiln._errors import Error

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages
"""A text, or messages such as `{"role": "user", "content": "Hello"}`."""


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

    def decode(self, tokens: Iterable[int]) -> str:
        """Leaves out special tokens."""
        return str(self._tokenizer.decode(list(tokens)))

    def decode_stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """Pieces that add up to `decode(tokens)`. None ends within a character."""
        # A token's text may depend on the one before it, which `recent` therefore starts with.
        recent: list[int] = []
        shown = 0
        for token in tokens:
            recent.append(token)
            before, text = self.decode(recent[:shown]), self.decode(recent)
            if len(text) > len(before) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text[len(before) :]
                recent = recent[shown:]
                shown = len(recent)
        if rest := self.decode(recent)[len(self.decode(recent[:shown])) :]:
            yield rest

    def find_tokens(self, tokens: Iterable[int | str]) -> list[int]:
        """The number of each token that is given as text."""
        if isinstance(tokens, str) or not isinstance(tokens, Iterable):
            raise Error(f"stop_tokens must be a list, not {tokens!r}")
        return [self._find_token(token) if isinstance(token, str) else token for token in tokens]

    def _find_token(self, text: str) -> int:
        tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
        if len(tokens) == 1:
            return int(tokens[0])
        if (token := self._tokenizer.token_to_id(text)) is None:
            raise Error(f"{text!r} is {len(tokens)} tokens, and a stop token must be one")
        return int(token)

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

"""Renders a chat template in a sandbox, with the settings and helpers that transformers gives it."""

import json
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from trireme.coerce import coerce
from trireme.errors import RequestError

_EXAMPLE = '[{"role": "user", "content": "Hello"}]'
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class ChatTemplate:
    def __init__(self, source: str | None, special_tokens: dict[str, Any]) -> None:
        self._source = source
        self._special_tokens = special_tokens

    def render(self, messages: str) -> str:
        """Takes JSON, and returns the text that asks for the assistant's next turn."""
        if self._source is None:
            raise RequestError("messages needs a chat template, and this model has none. Send text_input.")
        chat = _parse(messages)
        try:
            return self._template.render(
                messages=chat, tools=None, documents=None, add_generation_prompt=True, **self._special_tokens
            )
        except Exception as error:  # A template is the checkpoint's code, and may raise anything.
            raise RequestError(f"The model's chat template refused these messages: {error}") from None

    @cached_property
    def _template(self) -> jinja2.Template:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        helpers = {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        return environment.from_string(self._source or "", globals=helpers)


def _parse(messages: str) -> list[dict[str, Any]]:
    try:
        chat = coerce(json.loads(messages), list[dict[str, Any]])
        json.dumps(chat, ensure_ascii=False, allow_nan=False).encode()  # Python reads NaN, and half a surrogate pair.
    except (ValueError, RecursionError) as error:
        raise RequestError(f"messages must be JSON like {_EXAMPLE}: {error}.") from None
    if not chat or not all(isinstance(message.get("role"), str) for message in chat):
        raise RequestError(f"messages must hold at least one message, each with a role, like {_EXAMPLE}.")
    # Templates expect an absent key where OpenAI's clients send null, and disagree on the name for reasoning.
    chat = [{key: value for key, value in message.items() if value is not None} for message in chat]
    for message in chat:
        if reasoning := [message[key] for key in _REASONING_KEYS if key in message]:
            message["reasoning_content"] = reasoning[0]
            message.setdefault("thinking", reasoning[0])
    return chat


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's tokens for training, and adds no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Unlike Jinja's own filter, this neither escapes HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)

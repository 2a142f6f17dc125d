"""Renders a chat template in a sandbox, with the settings and helpers that transformers gives it."""

import json
import re
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from trireme.config import limits
from trireme.config.errors import LoadError, RequestError
from trireme.text.messages import parse_messages, parse_tools, with_tools_as_text

_END_MARK = "TRIREME_CONTINUES_HERE"


class ChatTemplate:
    def __init__(self, source: str | None, special_tokens: dict[str, Any], tool_source: str | None = None) -> None:
        """Some checkpoints have a second template, for chats with tools."""
        self._source, self._tool_source = source, tool_source or source
        self._special_tokens = special_tokens

    def render(self, messages: str, tools: str | None = None) -> str:
        """Takes JSON, and returns the text that asks for the assistant's next turn, or the rest of its last."""
        chat, functions = parse_messages(messages), parse_tools(tools)
        begun = chat[-1]["role"] == "assistant" and chat[-1].get("content") and "tool_calls" not in chat[-1]
        if (source := self._tool_source if functions else self._source) is None:
            raise RequestError(
                "messages needs a chat template, and this model has none. Start the server with --chat-template, "
                "or send text_input."
            )
        uses_tools = functions or any(message["role"] == "tool" for message in chat)
        if uses_tools and not re.search(r"\btools\b" if functions else "tool", source):
            chat = with_tools_as_text(chat, functions)
        if "developer" not in source:  # OpenAI's newer name for it.
            chat = [message | {"role": "system"} if message["role"] == "developer" else message for message in chat]
        if begun:  # Searching for the message's own text could find the template's instead.
            chat[-1] = chat[-1] | {"content": chat[-1]["content"] + _END_MARK}
        values = {"messages": chat, "tools": functions or None, "documents": None, "add_generation_prompt": True}
        parts, size = [], 0
        try:
            for part in _compile(source).generate(**values, **self._special_tokens):
                parts.append(part)
                if (size := size + len(part)) > 2 * limits.PROMPT_BYTES:
                    raise OverflowError(f"it makes more than {2 * limits.PROMPT_BYTES} characters of them")
        except Exception as error:  # A template is the checkpoint's code, and may raise anything.
            raise RequestError(f"The model's chat template refused these messages: {error}") from None
        text = "".join(parts)
        return text.rsplit(_END_MARK, 1)[0] if begun else text


def read_template(given: str) -> str:
    """The template that --chat-template names, or is."""
    try:
        source = given if "{" in given else Path(given).read_text()
        if given.endswith(".json"):
            source = json.loads(source)["chat_template"]
            if isinstance(source, list):
                source = {each["name"]: each["template"] for each in source}["default"]
        _compile(source)
    except (OSError, ValueError, LookupError, TypeError, jinja2.TemplateError) as error:
        raise LoadError(
            f"Cannot read a template from --chat-template {given[:200]} ({type(error).__name__}: {error}). "
            "Give a Jinja file, or a tokenizer_config.json that has a chat_template."
        ) from None
    return source


@cache
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    helpers = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    return environment.from_string(source, globals=helpers)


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

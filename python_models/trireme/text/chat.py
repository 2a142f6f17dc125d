"""Chat templates, rendered in Jinja's sandbox with the settings and helpers that transformers gives them."""

import json
import re
from datetime import datetime
from functools import cache
from os.path import commonprefix
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from trireme.config import limits
from trireme.config.errors import LoadError, RequestError
from trireme.text.messages import Message, Tool, parse_messages, parse_tools, with_tools_as_text

_CONTINUE_MARK = "TRIREME_CONTINUES_HERE"
_MAX_CHARACTERS = 2 * limits.PROMPT_BYTES


class ChatTemplate:
    """The counterpart of transformers' `apply_chat_template`."""

    def __init__(self, source: str | None, special_tokens: dict[str, Any], tool_source: str | None = None) -> None:
        """`tool_source` is the second template that some checkpoints have, for chats with tools."""
        self._source = source
        self._tool_source = tool_source or source
        self._special_tokens = special_tokens

    @property
    def source(self) -> str | None:
        """The template for chats with tools."""
        return self._tool_source

    @property
    def reads_tools(self) -> bool:
        """Whether the template itself tells the model of tools."""
        return self.source is not None and "tools" in _variables(self.source)

    def render_turn(self, message: Message, tools: list[Tool]) -> str | None:
        """What the template itself writes for an assistant's message, from where the generation prompt begins.

        None if the template fails, or leaves the message's calls out.
        """
        if self.source is None:
            return None
        try:
            question, answer = parse_messages(json.dumps([{"role": "user", "content": "Hello"}, message]))
            asked = self._fill(self.source, [question], tools, add_generation_prompt=False)
            prompted = self._fill(self.source, [question], tools)
            answered = self._fill(self.source, [question, answer], tools, add_generation_prompt=False)
        except Exception:  # A template is the checkpoint's code, and may raise anything.
            return None
        shared = commonprefix([asked, prompted, answered])
        if shared != asked:  # The texts may part inside a token, as <|endoftext|> and <|assistant|> do.
            shared = re.sub(r"<[^<>\s]*\Z", "", shared)
        turn = answered[len(shared) :]
        names = [call["function"]["name"] for call in answer.get("tool_calls", ())]
        return turn if all(name in turn for name in names) else None

    def render(self, messages: str, tools: str | None = None) -> str:
        """Takes the request's JSON fields, and returns the prompt for the assistant's next turn.

        If the last message is the assistant's own, the prompt continues that message instead.
        """
        chat = parse_messages(messages)
        functions = parse_tools(tools)
        source = self._tool_source if functions else self._source
        if source is None:
            raise RequestError(
                "messages needs a chat template, and this model has none. Start the server with --chat-template, "
                "or send text_input."
            )
        last = chat[-1]
        continues = last["role"] == "assistant" and last.get("content") and "tool_calls" not in last
        if continues:  # A mark shows where to cut. A search for the message's text could find the template's own.
            chat[-1] = last | {"content": last["content"] + _CONTINUE_MARK}
        try:
            text = self._fill(source, _adapt(chat, functions, source), functions)
        except Exception as error:  # A template is the checkpoint's code, and may raise anything.
            raise RequestError(f"The model's chat template refused these messages: {error}") from None
        return text.rsplit(_CONTINUE_MARK, 1)[0] if continues else text

    def _fill(self, source: str, chat: list[Message], tools: list[Tool], add_generation_prompt: bool = True) -> str:
        """Renders part by part, so that a template cannot use up the memory."""
        template = _compile(source)
        parts = []
        size = 0
        for part in template.generate(
            messages=chat,
            tools=tools or None,
            documents=None,
            add_generation_prompt=add_generation_prompt,
            **self._special_tokens,
        ):
            parts.append(part)
            size += len(part)
            if size > _MAX_CHARACTERS:
                raise OverflowError(f"it makes more than {_MAX_CHARACTERS} characters of them")
        return "".join(parts)


def read_template(given: str) -> str:
    """The template that --chat-template gives: a Jinja file, a tokenizer_config.json, or the template's own text."""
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


def _adapt(chat: list[Message], tools: list[Tool], source: str) -> list[Message]:
    """Rewrites what this template does not support. A role is not a variable, so it is looked for in the source."""
    ignores_tools = bool(tools) and "tools" not in _variables(source)
    ignores_results = "tool" not in source and any(message["role"] == "tool" for message in chat)
    if ignores_tools or ignores_results:
        chat = with_tools_as_text(chat, tools)
    if "developer" not in source:  # OpenAI's newer name for the system role.
        chat = [message | {"role": "system"} if message["role"] == "developer" else message for message in chat]
    return chat


@cache
def _variables(source: str) -> set[str]:
    """The variables that a template reads from its caller."""
    return jinja2.meta.find_undeclared_variables(_environment().parse(source))


@cache
def _compile(source: str) -> jinja2.Template:
    return _environment().from_string(source)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's tokens for training, and adds no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Unlike Jinja's own filter, this neither escapes HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)

"""Runs a chat template in Jinja's sandbox, with the settings and helpers that transformers gives it."""

import json
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from functools import cache, cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox
from jinja2 import nodes

from trireme.config import limits

_MAX_CHARACTERS = 2 * limits.PROMPT_BYTES
_MAX_ITEMS = 100_000  # In a list that a template appends to.


class Program:
    """A template's source, compiled when it is first used."""

    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self.source = source
        self._special_tokens = special_tokens

    @cached_property
    def variables(self) -> set[str]:
        """The variables that it may read from its caller."""
        try:
            return jinja2.meta.find_undeclared_variables(_environment().parse(self.source))
        except jinja2.TemplateError:  # Each chat gets the error from run().
            return set()

    @cached_property
    def deleted_texts(self) -> set[str]:
        """What it deletes from strings, as in `content.replace("/think", "")`."""
        found = set()
        for node in _environment().parse(self.source).find_all((nodes.Call, nodes.Filter)):
            match node:
                case (
                    nodes.Call(node=nodes.Getattr(attr="replace"), args=[nodes.Const() as old, nodes.Const(value="")])
                    | nodes.Filter(name="replace", args=[nodes.Const() as old, nodes.Const(value="")])
                ):
                    found.add(str(old.value))
        return found

    def run(self, variables: Mapping[str, Any]) -> str:
        """Renders part by part, so that a template cannot use up the memory. It may raise anything."""
        given = {"documents": None, **self._special_tokens, **variables}
        given = {name: _GivenList(value) if isinstance(value, list) else value for name, value in given.items()}
        parts = []
        size = 0
        for part in compile_template(self.source).generate(given):
            parts.append(part)
            size += len(part)
            _check_size(size)
        return "".join(parts)


@cache
def compile_template(source: str) -> jinja2.Template:
    return _environment().from_string(source)


class _GivenList(list[Any]):
    """A list from the template's caller, which the template may not change."""


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Also lets a template keep a queue in a list of its own, as Kimi's does."""

    intercepted_binops = frozenset({"*"})

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is list and attribute == "append":
            return _bounded_append(obj)
        if type(obj) is list and attribute == "pop":
            return obj.pop
        return super().getattr(obj, attribute)

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        """A request's own numbers reach the template, and must not repeat a string without end."""
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                _check_size(len(repeated) * times)
        return super().call_binop(context, operator, left, right)


def _bounded_append(items: list[Any]) -> Callable[[Any], None]:
    def append(item: Any) -> None:
        if len(items) >= _MAX_ITEMS:
            raise OverflowError(f"it makes more than {_MAX_ITEMS} items of them")
        items.append(item)

    return append


def _check_size(characters: int) -> None:
    if characters > _MAX_CHARACTERS:
        raise OverflowError(f"it makes more than {_MAX_CHARACTERS} characters of them")


@cache
def _environment() -> jinja2.Environment:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's tokens for training, and adds no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Unlike Jinja's own filter, this neither escapes HTML nor sorts keys."""
    if isinstance(value, Iterator):  # What `map` and `select` give.
        value = list(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)

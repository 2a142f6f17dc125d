"""Decides, for one request, how its answer is parsed and what grammar holds it."""

from dataclasses import dataclass
from functools import lru_cache

from trireme.config.errors import RequestError, did_you_mean
from trireme.config.parsing import Parsing
from trireme.config.request import SamplingParams
from trireme.text.grammar import guide_text
from trireme.text.messages import Tool, parse_tools
from trireme.text.parsers.formats import TOOL_FORMATS
from trireme.text.parsers.grammars.response import response_grammar
from trireme.text.parsers.schema_types import argument_types
from trireme.text.parsers.syntax import ReasoningFormat, ResponseFormat
from trireme.text.schemas import JsonSchema, enforceable

_ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class _Tools:
    """What follows from a request's tools. An agent sends the same ones with every turn, so this is cached."""

    types: dict[str, dict[str, list[str]]]
    has_strict: bool
    grammar: str


def plan_response(
    format: ResponseFormat, params: SamplingParams, guide: str, prompt: str, continued: str | None
) -> tuple[Parsing | None, str]:
    """Returns the Request's `parsing` and `grammar`.

    `guide` is the request's own grammar. `continued` is the text of the message that the prompt continues, if any.
    """
    must_call = params.tool_choice == "required"
    if must_call and (params.ignore_eos or params.min_tokens):
        raise RequestError("A forced tool call decides where its answer ends. Leave out ignore_eos and min_tokens.")
    offered = None if params.tool_choice == "none" else params.tools
    tools = _prepare(format, offered, params.allowed_tools, must_call, guide)
    reasoning = format.reasoning
    if not tools.types and not reasoning.openings:
        return None, guide
    if _spells_reasoning(params, reasoning):
        if tools.types or params.thinking_token_budget is not None:
            other = "tools" if tools.types else "thinking_token_budget"
            raise RequestError(
                f"guided_decoding_guide spells the reasoning, so it cannot go with {other}. "
                "Have it describe only what follows the reasoning."
            )
        return None, guide

    starts_thinking = _is_thinking(reasoning, prompt, continued)
    has_closed = prompt.rstrip().endswith(reasoning.closings)
    own = format.calls[0]
    # A model with no format of its own does not know how to end a list of calls.
    one_call = own.ends_answer or (must_call and own == TOOL_FORMATS["json"][0])
    parsing = Parsing(
        tools=tools.types,
        must_call=must_call,
        parallel_calls=params.parallel_tool_calls and not one_call,
        has_guide=bool(guide),
        needs_grammar=must_call or bool(guide) or tools.has_strict,
        starts_thinking=starts_thinking,
        may_think=bool(reasoning.openings) and continued is None and not has_closed,
        continues=continued is not None and not starts_thinking,
        earlier_calls=prompt.count(own.heads[0].partition("{name}")[0]) if own.id else 0,
    )
    is_held = tools.types or guide or params.thinking_token_budget is not None
    return parsing, tools.grammar if is_held else ""


def _spells_reasoning(params: SamplingParams, reasoning: ReasoningFormat) -> bool:
    """Whether the request's own expression or grammar has the reasoning in it, and so describes the whole answer."""
    if params.guided_decoding_guide_type.startswith("json"):
        return False
    source = guide_text(params)
    return any(closing in source for closing in reasoning.closings)


def _is_thinking(reasoning: ReasoningFormat, prompt: str, continued: str | None) -> bool:
    """Whether the prompt ends inside reasoning. Only its last turn counts, as a user may write the marks too."""
    if continued is None:
        return prompt.rstrip().endswith(tuple(opening.strip() for opening in reasoning.openings))
    longest = max(map(len, reasoning.openings), default=0)
    turn = prompt[-len(continued) - longest - 2 :]
    opened, closed = (max(map(turn.rfind, marks), default=-1) for marks in (reasoning.openings, reasoning.closings))
    return opened > closed


@lru_cache(16)
def _prepare(format: ResponseFormat, text: str | None, allowed: tuple[str, ...], must_call: bool, guide: str) -> _Tools:
    functions = _callable(parse_tools(text), allowed if text else (), must_call)
    has_strict = any(function.get("strict") for function in functions.values())
    schemas = {name: _parameters(function) for name, function in functions.items()}
    try:
        schemas = {name: enforceable(schema) for name, schema in schemas.items()}
        grammar = response_grammar(format, schemas, guide)
    except (ValueError, RecursionError) as error:
        if must_call or has_strict:
            raise RequestError(f"tools cannot be followed: {error}. Correct the schema, or make it simpler.") from None
        grammar = response_grammar(format, dict.fromkeys(schemas, enforceable(_ANY_OBJECT)), guide)
    return _Tools({name: argument_types(schema) for name, schema in schemas.items()}, has_strict, grammar)


def _callable(tools: list[Tool], allowed: tuple[str, ...], must_call: bool) -> dict[str, Tool]:
    functions = {}
    for tool in tools:
        function = tool.get("function", tool)
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(name, str) or not name.strip():
            raise RequestError('Each of tools needs a name, as in {"type": "function", "function": {"name": "f"}}.')
        functions[name] = function
    for name in allowed:
        if name not in functions:
            suggestion = did_you_mean(name, functions) or " Add it."
            raise RequestError(f"allowed_tools names {name[:100]!r}, but tools has no such function.{suggestion}")
    if must_call and not functions:
        raise RequestError("tool_choice asks for a call, but tools has no such function. Add it.")
    return {name: functions[name] for name in allowed} or functions


def _parameters(function: Tool) -> JsonSchema:
    schema = function.get("parameters") or function.get("arguments") or {}  # The second is TGI's name.
    if not isinstance(schema, dict):
        raise RequestError(f"In tools, the parameters of {function['name'][:100]!r} must be a JSON Schema object.")
    takes_nothing = not schema or schema.get("properties") == {}
    return _ANY_OBJECT | ({"additionalProperties": False} if takes_nothing else {}) | schema

"""The ways in which a request holds its answer to a grammar: OpenAI's `response_format`, and vLLM's two."""

from typing import Any, NamedTuple

from pydantic import Field

from trireme.config.limits import GRAMMAR_BYTES
from trireme.gateway.dialects.formats import Format
from trireme.gateway.errors import GatewayError
from trireme.gateway.http import Body

_Schema = str | dict[str, Any]


class Constraint(NamedTuple):
    field: str  # The one that the client wrote, for error messages.
    format: Format


class StructuredOutputs(Body):
    json_schema: _Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1)
    grammar: str | None = None
    # These two are refused.
    structural_tag: Any = None
    whitespace_pattern: str | None = None


class ConstraintFields(Body):
    response_format: Format | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(None, min_length=1)
    guided_grammar: str | None = None

    def constraint(self) -> Constraint | None:
        given = _constraints("guided_", self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar)
        if self.response_format and self.response_format.type != "text":
            given.append(Constraint("response_format", self.response_format))
        if self.structured_outputs:
            given += _structured_constraints(self.structured_outputs)
        if len(given) > 1:
            names = " and ".join(constraint.field for constraint in given)
            raise GatewayError("validation", f"An answer can follow one grammar, and this has {names}. Send one.")
        return given[0] if given else None


def _structured_constraints(outputs: StructuredOutputs) -> list[Constraint]:
    for name in ("structural_tag", "whitespace_pattern"):
        if getattr(outputs, name) is not None:
            raise GatewayError("validation", f"structured_outputs.{name} is not supported. Use a grammar instead.")
    given = _constraints("structured_outputs.", outputs.json_schema, outputs.regex, outputs.choice, outputs.grammar)
    if outputs.json_object:
        given.append(Constraint("structured_outputs.json_object", Format(type="json_object")))
    return given


def _constraints(
    prefix: str, schema: _Schema | None, regex: str | None, choice: list[str] | None, grammar: str | None
) -> list[Constraint]:
    sources = [
        ("json", "json", schema),
        ("regex", "regex", regex),
        ("choice", "regex", _one_of(choice) if choice else None),
        ("grammar", "grammar", grammar),
    ]
    return [
        Constraint(prefix + name, Format.model_validate({"type": kind, "value": source}))
        for name, kind, source in sources
        if source is not None
    ]


def _one_of(texts: list[str]) -> str:
    """A regular expression that matches exactly these."""
    if (size := len(texts) + sum(map(len, texts))) > GRAMMAR_BYTES:
        message = f"The choices may have {GRAMMAR_BYTES} characters together, not {size}. Send fewer or shorter ones."
        raise GatewayError("validation", message)
    escaped = ("".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text) for text in texts)
    return f"({'|'.join(escaped)})"

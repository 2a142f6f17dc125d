"""Structured output: translates a request's JSON Schema, regular expression or grammar into llguidance's form."""

import json
import re

from trireme.config.errors import RequestError
from trireme.config.limits import parse_json
from trireme.config.request import SamplingParams
from trireme.text.schemas import enforceable

_ANY_OBJECT = '{"type": "object"}'
_ESCAPE = re.compile(r"\\(?:x\{([0-9a-f]{1,4})\}|u([0-9a-f]{4}))?", re.IGNORECASE)


def grammar_of(params: SamplingParams) -> str:
    """The grammar that the engine will compile, or "" if the answer is not constrained."""
    kind = params.guided_decoding_guide_type
    source = params.guided_decoding_guide
    if not kind and not source:
        return ""
    if not kind or (not source and kind != "json"):
        raise RequestError("guided_decoding_guide and guided_decoding_guide_type go together. Send both.")
    if params.ignore_eos or params.min_tokens:
        raise RequestError("A guide decides where its answer ends. Leave out ignore_eos and min_tokens.")
    try:
        return _translate(kind, source)
    except RequestError:
        raise
    except (ValueError, RecursionError) as error:
        raise RequestError(f"guided_decoding_guide is not a valid {kind}: {str(error)[:500]}") from None


def guide_text(params: SamplingParams) -> str:
    """The request's guide without its escapes, in which to look for the tokens and marks that it spells."""

    def character(escape: re.Match[str]) -> str:
        code = escape[1] or escape[2]
        return chr(int(code, 16)) if code else ""

    return _ESCAPE.sub(character, params.guided_decoding_guide).encode(errors="ignore").decode()


def _translate(kind: str, source: str) -> str:
    import llguidance  # Not among transformers' dependencies, and only a request with a grammar needs it.

    if kind == "regex":
        # "d" limits \d to ASCII. In Rust's syntax it would match the digits of every script.
        return llguidance.grammar_from("lark", f"start: /{llguidance.regex_to_lark(source, 'd')}/")
    if kind not in ("json", "json_schema"):
        return llguidance.grammar_from("grammar", source)
    schema = parse_json("guided_decoding_guide", source or _ANY_OBJECT, example=_ANY_OBJECT)
    if not isinstance(schema, dict):
        raise RequestError(f"guided_decoding_guide must be a JSON Schema, such as {_ANY_OBJECT}.")
    return llguidance.LLMatcher.grammar_from_json_schema(json.dumps(enforceable(schema)))

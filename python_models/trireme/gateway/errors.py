"""The errors that the gateway returns. A route's path decides their form: Anthropic's, OpenAI's or TGI's."""

import re
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, Self

from msgspec import Struct

from trireme.config.errors import exceeds_context

# The `error_type` in an error's body.
Kind = Literal["validation", "not_found", "unauthorized", "too_large", "overloaded", "unavailable", "generation"]

# What an error repeats of the request, or of a template's or a library's own error.
_QUOTED = "|".join(
    [
        r"(?<!\w)'(?:[^'\\]|\\.)*'",
        r'"(?:[^"\\]|\\.)*"',
        r"Did you mean .*",
        r": .*",  # Our own words name no field after a colon.
    ]
)


class _Form(NamedTuple):
    tgi_status: int
    openai_status: int
    openai_type: str
    anthropic_status: int
    anthropic_type: str
    tgi_prefix: str = ""  # What TGI's own message begins with.


_FORMS: dict[Kind, _Form] = {
    "validation": _Form(422, 400, "invalid_request_error", 400, "invalid_request_error", "Input validation error: "),
    "not_found": _Form(404, 404, "invalid_request_error", 404, "not_found_error"),
    "unauthorized": _Form(401, 401, "authentication_error", 401, "authentication_error"),
    "too_large": _Form(413, 413, "invalid_request_error", 413, "request_too_large"),
    "overloaded": _Form(429, 429, "rate_limit_error", 529, "overloaded_error", "Model is overloaded. "),
    "unavailable": _Form(503, 503, "server_error", 503, "api_error"),
    "generation": _Form(424, 500, "server_error", 500, "api_error"),
}


class OpenAIError(Struct):
    message: str
    type: str
    param: None
    code: Kind | Literal["context_length_exceeded"]


class ErrorBody(Struct):
    error: str | OpenAIError
    error_type: Kind | Literal["healthcheck"]


class AnthropicDetails(Struct):
    error_code: str


class AnthropicError(Struct, omit_defaults=True):
    type: str
    message: str
    details: AnthropicDetails | None = None


class AnthropicErrorBody(Struct, kw_only=True):
    type: str = "error"
    error: AnthropicError


class GatewayError(Exception):
    """Ends a request with an HTTP error, or with an error event if its stream has begun."""

    def __init__(self, kind: Kind, message: str, details: AnthropicDetails | None = None) -> None:
        self.kind = kind
        self.message = message
        self.details = details

    def with_field_names(self, names: Mapping[str, str]) -> Self:
        """The same error, with the ensemble's field names replaced by those of the client's API.

        A key may also be a phrase, for advice that takes other words in this API. An empty name stands for a field that
        this API lacks, and the advice to set it is dropped. Text that the error quotes stays as it is.
        """

        def renamed(match: re.Match[str]) -> str:
            if match["quoted"]:
                return match[0]
            return names.get(match["name"] or "", "")

        present = sorted((key for key in names if names[key]), key=len, reverse=True)
        pattern = (
            rf"(?P<quoted>{_QUOTED})"
            r"| \(text_input[^)]*\)"  # The list of the ensemble's prompt fields.
            rf"|, or (?:set|send) (?:{_any_of(key for key in names if not names[key])})\b[\w ]*"
            rf"|(?<![\w-])(?P<name>{_any_of(present)})(?!\w)"
        )
        message = re.sub(pattern, renamed, self.message, flags=re.DOTALL)
        return type(self)(self.kind, message, self.details)

    def status(self, path: str) -> int:
        form = _FORMS[self.kind]
        if _is_anthropic_route(path):
            return form.anthropic_status
        return form.openai_status if _is_openai_route(path) else form.tgi_status

    def body(self, path: str) -> ErrorBody | AnthropicErrorBody:
        if _is_anthropic_route(path):
            return AnthropicErrorBody(error=self._for_anthropic())
        if _is_openai_route(path):
            return ErrorBody(self.for_openai(), self.kind)
        return ErrorBody(_FORMS[self.kind].tgi_prefix + self.message, self.kind)

    def for_openai(self) -> OpenAIError:
        """Agents shorten their history when they see the code context_length_exceeded."""
        error = OpenAIError(self.message, _FORMS[self.kind].openai_type, param=None, code=self.kind)
        if exceeds_context(self.message):
            error.code = "context_length_exceeded"
        return error

    def _for_anthropic(self) -> AnthropicError:
        """Agents shorten their history when they see these words."""
        prefix = "prompt is too long: " if exceeds_context(self.message) else ""
        return AnthropicError(_FORMS[self.kind].anthropic_type, prefix + self.message, self.details)


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"


def _is_anthropic_route(path: str) -> bool:
    return f"{path}/".startswith("/v1/messages/")


def _is_openai_route(path: str) -> bool:
    return path.startswith("/v1/")

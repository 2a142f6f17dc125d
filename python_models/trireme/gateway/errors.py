"""The errors that the gateway returns. Routes under /v1 give them OpenAI's form, and all others TGI's."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple, Self

from msgspec import Struct

# The `error_type` in an error's body.
Kind = Literal["validation", "not_found", "unauthorized", "too_large", "overloaded", "unavailable", "generation"]


class _Form(NamedTuple):
    tgi_status: int
    openai_status: int
    openai_type: str
    tgi_prefix: str = ""  # What TGI's own message begins with.


_FORMS: dict[Kind, _Form] = {
    "validation": _Form(422, 400, "invalid_request_error", "Input validation error: "),
    "not_found": _Form(404, 404, "invalid_request_error"),
    "unauthorized": _Form(401, 401, "authentication_error"),
    "too_large": _Form(413, 413, "invalid_request_error"),
    "overloaded": _Form(429, 429, "rate_limit_error", "Model is overloaded. "),
    "unavailable": _Form(503, 503, "server_error"),
    "generation": _Form(424, 500, "server_error"),
}


class OpenAIError(Struct):
    message: str
    type: str
    param: None
    code: Kind


class ErrorBody(Struct):
    error: str | OpenAIError
    error_type: Kind | Literal["healthcheck"]


class GatewayError(Exception):
    """Ends a request with an HTTP error, or with an error event if its stream has begun."""

    def __init__(self, kind: Kind, message: str) -> None:
        self.kind = kind
        self.message = message

    def with_field_names(self, names: Mapping[str, str]) -> Self:
        """The same error, with the ensemble's field names replaced by those of the client's API."""
        message = re.sub(r" \(text_input[^)]*\)", "", self.message)  # The list of the ensemble's prompt fields.
        message = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), message)
        return type(self)(self.kind, message)

    def status(self, path: str) -> int:
        form = _FORMS[self.kind]
        return form.openai_status if _is_openai_route(path) else form.tgi_status

    def body(self, path: str) -> ErrorBody:
        form = _FORMS[self.kind]
        if _is_openai_route(path):
            return ErrorBody(OpenAIError(self.message, form.openai_type, param=None, code=self.kind), self.kind)
        return ErrorBody(form.tgi_prefix + self.message, self.kind)


def _is_openai_route(path: str) -> bool:
    return path.startswith("/v1/")

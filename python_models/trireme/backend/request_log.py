"""The log's line for each request. The gateway writes it for its own clients, and the ensemble for Triton's."""

import json
import logging

import msgspec

from trireme.config.options import REQUEST_LINE
from trireme.config.request import SamplingParams

log = logging.getLogger(__name__)

MOST_ID_CHARACTERS = 128


class RequestRecord(msgspec.Struct, omit_defaults=True):
    """What a line says. A field that does not apply is left out."""

    request_id: str
    route: str  # The gateway's path, or "triton".
    status: int | None = None  # HTTP's.
    model: str = ""
    adapter: str = ""
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    generated_tokens: int | None = None
    finish_reason: str = ""
    failure: str = ""  # Only its kind, as its message may quote the request.
    queue_ms: int | None = None
    first_token_ms: int | None = None
    total_ms: int | None = None
    trace_id: str = ""
    prompt: str = ""  # Only with --max-log-len.

    def write(self) -> None:
        # Escaping all but ASCII keeps a client's text from breaking the line, or from steering a terminal.
        log.info("%s%s", REQUEST_LINE, json.dumps(msgspec.to_builtins(self)))


def milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def prompt_excerpt(params: SamplingParams, length: int) -> str:
    """The start of a prompt, in whichever form it came."""
    if not length:
        return ""
    return (params.text_input or params.messages or " ".join(map(str, (params.input_ids or ())[:length])))[:length]

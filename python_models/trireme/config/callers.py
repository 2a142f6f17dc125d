"""The private protocol between the ensemble and Trireme's own clients of it: `ensemble_unary`, the gateway and Client.

They name themselves in a request parameter, and get more than other clients do.
"""

import re
from dataclasses import dataclass
from typing import Literal, cast, get_args

from trireme.config.request import Limits
from trireme.config.sampling_defaults import SamplingDefaults

PARAMETER = "trireme_caller"

Caller = Literal[
    "",  # Any other client.
    "client",  # Is like any other client, but finds an error's code in its text.
    "unary",  # Gets heartbeats, and then the whole answer in one response.
    # The rest are the gateway, whose messages backend/gateway_wire.py describes.
    "gateway",  # Generates.
    "cancel",  # Aborts a request.
    "status",  # Generates nothing. The reply is a Status, as JSON.
    "tokens",  # Generates nothing. The reply is a PromptSpans, as JSON.
    "text",  # Generates nothing. The reply is input_ids as a Detokenized, as JSON.
    "adapters",  # Carries out an AdapterUpdate. The reply is the Status after it.
]
PUBLIC_CALLERS = ("", "client", "unary")  # These send and get the documented tensors.
ErrorCode = Literal["INVALID_ARG", "UNAVAILABLE", "INTERNAL", "CANCELLED"]  # As Triton names them.

OVERLOADED = "The server is at its max_concurrent_requests"
NO_ADAPTER_UPDATES = "Adapters cannot be changed on this server. Start it with --allow-adapter-updates."
_CODE_TAG = re.compile(f"<({'|'.join(get_args(ErrorCode))})>")


@dataclass(frozen=True)
class Status:
    """The served model, its limits, and its health and load at this moment."""

    trouble: str  # Why requests cannot be served now. Empty when healthy.
    model_id: str
    model_sha: str | None  # The commit, if the model came from the Hub.
    max_concurrent_requests: int
    limits: Limits
    sampling_defaults: SamplingDefaults
    running: int
    waiting: int
    cache_usage: float = 0.0
    running_adapters: tuple[str, ...] = ()  # Those of requests that get tokens.
    waiting_adapters: tuple[str, ...] = ()
    allows_adapter_updates: bool = False


@dataclass(frozen=True)
class AdapterUpdate:
    """A change to the adapters of a live server. The fields have vLLM's names."""

    action: Literal["load", "unload"]
    lora_name: str
    lora_path: str = ""


@dataclass(frozen=True)
class EngineTimes:
    """A finished request's course through the engine, in Unix time."""

    arrived: float
    scheduled: float
    first_token: float
    last_token: float


def overloaded(capacity: int) -> str:
    """The message for a request beyond --max-concurrent-requests."""
    return f"{OVERLOADED} of {capacity}. Try again later."


def with_code(message: str, code: ErrorCode) -> str:
    """Puts an error's code in its text, because neither a gRPC stream nor a call between models keeps the code."""
    return f"<{code}>{message}"


def split_code(text: str) -> tuple[str, ErrorCode | None]:
    """Undoes with_code(), and drops the prefix that Triton adds. Triton's own errors have no code."""
    match = _CODE_TAG.search(text)
    if match is None:
        return text, None
    return text[match.end() :], cast(ErrorCode, match[1])

"""What the ensemble's steps tell each other, as MessagePack in a tensor of bytes."""

from typing import Literal

from msgspec import Struct

from trireme.request import Request
from trireme.text.answer import Token


class Tokenized(Struct):
    """From `tokenizer` to `llm`."""

    request: Request
    unary: bool  # From `ensemble_unary`, which is shown the heartbeats so that it can cancel.


class Progress(Struct, omit_defaults=True):
    """From `llm` to `detokenizer`. With nothing but an id, it is a heartbeat."""

    id: str
    start: Tokenized | None = None  # In the first, as a step cannot read tensors from before `llm`.
    tokens: list[Token] = []
    prompt_logprobs: list[float] = []
    finish_reason: str = ""
    # Failures travel as data: an error from `llm` would make Triton drop the text still on its way.
    error: str = ""
    error_code: Literal["INVALID_ARG", "UNAVAILABLE", "INTERNAL", "CANCELLED"] = "INTERNAL"

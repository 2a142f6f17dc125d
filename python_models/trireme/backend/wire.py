"""What the ensemble's steps tell each other, as MessagePack in a tensor of bytes."""

from typing import Literal

from msgspec import Struct

from trireme.config.request import Request
from trireme.text.answer import Token


class Tokenized(Struct, tag=True):
    """From `tokenizer` to `llm`."""

    request: Request
    caller: Literal["", "unary", "gateway"] = ""
    seconds: float = 0.0  # That it took.


class Question(Struct, tag=True):
    """In place of a request. `llm` answers with its status, unless `tokenizer` has answered already."""

    answer: bytes = b""


class Progress(Struct, omit_defaults=True):
    """From `llm` to `detokenizer`. With nothing but an id, it is a heartbeat."""

    id: str
    start: Tokenized | None = None  # In the first, as a step cannot read tensors from before `llm`.
    tokens: list[Token] = []
    prompt_logprobs: list[Token] = []
    queue_seconds: float | None = None  # With the first token.
    finish_reason: str = ""
    # Failures travel as data: an error from `llm` would make Triton drop the text still on its way.
    error: str = ""
    error_code: Literal["INVALID_ARG", "UNAVAILABLE", "INTERNAL", "CANCELLED"] = "INTERNAL"
    answer: bytes = b""  # To a question.

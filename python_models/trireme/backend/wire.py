"""The messages between the ensemble's steps. Each travels as MessagePack in a tensor of bytes."""

from msgspec import Struct

from trireme.config.callers import Caller, ErrorCode
from trireme.config.request import Request
from trireme.text.answer import Token


class Tokenized(Struct, tag=True):
    """From `tokenizer` to `llm`: a request to generate."""

    request: Request
    caller: Caller = ""
    validation_seconds: float = 0.0  # The time that it spent in `tokenizer`.
    with_ids: bool = False  # As in the gateway's PackedRequest.


class StatusQuery(Struct, tag=True):
    """From `tokenizer` to `llm`: the caller asks for the server's Status."""


class Reply(Struct, tag=True):
    """The finished `text_output` for a caller that generates nothing. Later steps pass it on without decoding it."""

    text_output: bytes


ToLlm = Tokenized | StatusQuery | Reply


class Progress(Struct, omit_defaults=True):
    """From `llm` to `detokenizer`: what is new for one request. With nothing but an id, it is a heartbeat."""

    id: str
    # In the first message only. Triton does not let a step after a decoupled model read tensors from before it.
    start: Tokenized | None = None
    tokens: list[Token] = []
    prompt_logprobs: list[Token] = []  # With the first token only.
    queue_seconds: float | None = None  # With the first token only.
    cached_tokens: int = 0  # With the first token only.
    finish_reason: str = ""
    # A failure travels as data, because an error from `llm` would make Triton drop the text that is still on its way.
    error: str = ""
    error_code: ErrorCode = "INTERNAL"
    reply: Reply | None = None  # In place of all the above.

    @property
    def is_last(self) -> bool:
        return bool(self.finish_reason or self.error or self.reply)

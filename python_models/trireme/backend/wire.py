"""The messages between the ensemble's steps, as MessagePack. They travel in a tensor of bytes, or on a Link."""

from msgspec import Struct

from trireme.config.callers import AdapterUpdate, Caller, EngineTimes, ErrorCode
from trireme.config.request import Request
from trireme.text.answer import Token

# From `tokenizer` to `llm`, through Triton.


class Tokenized(Struct, tag=True):
    """A request to generate."""

    request: Request
    caller: Caller = ""
    validation_seconds: float = 0.0  # The time that it spent in `tokenizer`.
    # As in the gateway's PackedRequest.
    with_ids: bool = False
    bundle_key: str = ""
    number: int = 0
    # For the log.
    request_id: str = ""
    logged_prompt: str = ""
    vocabulary: str = ""  # A digest of the tokenizer's, for the later steps to compare with theirs.


class StatusQuery(Struct, tag=True):
    """The caller asks for the server's Status."""


class Reply(Struct, tag=True):
    """The finished answer to one of the gateway's queries. Later steps pass it on without reading it."""

    text: str


class ChangeAdapters(Struct, tag=True):
    """The caller asks for an update of the adapters, and for the Status after it."""

    update: AdapterUpdate


ToLlm = Tokenized | StatusQuery | ChangeAdapters | Reply

# From `llm` to any instance of `detokenizer`, through Triton.


class Open(Struct, tag=True):
    """A request that the engine has taken. The instance that gets this sends all of its responses."""

    id: str
    start: Tokenized  # Triton does not let a step after a decoupled model read tensors from before it.


class Heartbeat(Struct, tag=True):
    """Asks whether a request's client is still there."""

    id: str
    caller: Caller


class Refusal(Struct, tag=True):
    """A request that the engine has not taken."""

    error: str
    error_code: ErrorCode
    caller: Caller


ToDetokenizer = Open | Heartbeat | Refusal | Reply

# From `llm` to the instance that opened a request, on their link. A message is a list of these.


class Progress(Struct, omit_defaults=True):
    """What is new for one request. It becomes one response."""

    id: str
    tokens: list[Token] = []
    prompt_logprobs: list[Token] = []  # With the first token only.
    queue_seconds: float | None = None  # With the first token only.
    cached_tokens: int = 0  # With the first token only.
    finish_reason: str = ""
    times: EngineTimes | None = None  # With the finish reason.
    # A failure travels as data, because an error from `llm` would make Triton drop the text that is still on its way.
    error: str = ""
    error_code: ErrorCode = "INTERNAL"

    @property
    def is_first(self) -> bool:
        return self.queue_seconds is not None

    @property
    def is_last(self) -> bool:
        return bool(self.finish_reason or self.error)


# Back to `llm`, on a link.


class Ack(Struct, tag=True):
    """An Open or a Heartbeat has been handled."""

    id: str


class Cancel(Struct, tag=True):
    """A request's client has left, or has been sent an error."""

    id: str


class Pull(Struct, tag=True):
    """The last list of Progress has been sent on, and the next may come."""


Feedback = Ack | Cancel | Pull

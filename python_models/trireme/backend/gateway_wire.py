"""What the gateway and the ensemble tell each other, as MessagePack.

A model repository declares only the tensors of the release that wrote it. So these messages travel in two that every
release has: a request in `text_input`, and a list of responses in `token_details`.

That list is a bundle. Each of Triton's responses costs CPU time in three processes, so all the streams of one gateway
process share one, which is sent on the gRPC call of any of them.
"""

from collections.abc import Iterator
from typing import Any, Self

from msgspec import DecodeError, Raw, Struct, msgpack

from trireme.config.callers import AdapterUpdate, EngineTimes
from trireme.text.details import Timings, TokenDetail
from trireme.text.parsers.parts import Call, Content, Part, Thought

REQUEST_TENSOR = "text_input"
RESPONSE_TENSOR = "token_details"

_CHUNK_TOKENS = 128
_CHUNK_DECODER = msgpack.Decoder(list[TokenDetail])


class PackedRequest(Struct, array_like=True):
    fields: dict[str, Any]  # Those of its SamplingParams that differ from their defaults.
    with_ids: bool = False  # Whether Extras are to list the ids of the prompt and the answer.
    bundle_key: str = ""  # Requests with the same key share bundles. Without one, it has bundles of its own.
    number: int = 0  # By which its responses name it.
    cancels: str = ""  # For the caller "cancel": the id of the request to abort.
    adapter_update: AdapterUpdate | None = None  # For the caller "adapters".


class _ImagesField(Struct):
    images: Raw = Raw()


class _ImagesOutline(Struct, array_like=True):
    fields: _ImagesField


_IMAGES_OUTLINE = msgpack.Decoder(_ImagesOutline)


def has_images(packed_request: bytes) -> bool:
    """It skips over the fields, so it is quick for a request of any size. False if that is no PackedRequest."""
    try:
        return bool(len(_IMAGES_OUTLINE.decode(packed_request).fields.images))
    except (DecodeError, UnicodeError, RecursionError):
        return False


class PackedPart(Struct, omit_defaults=True):
    """A Part, under the name of its kind."""

    content: Content | None = None
    thought: Thought | None = None
    call: Call | None = None

    @classmethod
    def of(cls, part: Part) -> Self:
        match part:
            case Content():
                return cls(content=part)
            case Thought():
                return cls(thought=part)
            case Call():
                return cls(call=part)


class PackedDetails(Struct, array_like=True, frozen=True):
    """Tokens with their details, which stay encoded until they are read.

    As objects, a million would stall the gateway while they are made, at each garbage collection and as they are freed.
    """

    chunks: tuple[Raw, ...] = ()
    logprobs: int = 0  # How many it holds, those of alternatives included.

    @classmethod
    def of(cls, tokens: list[TokenDetail]) -> Self:
        starts = range(0, len(tokens), _CHUNK_TOKENS)
        chunks = tuple(Raw(msgpack.encode(tokens[start : start + _CHUNK_TOKENS])) for start in starts)
        return cls(chunks, sum(1 + len(token.top_logprobs) for token in tokens))

    def __iter__(self) -> Iterator[TokenDetail]:
        for chunk in self.chunks:
            yield from _CHUNK_DECODER.decode(chunk)

    def __bool__(self) -> bool:
        return bool(self.chunks)

    def __add__(self, later: Self) -> Self:
        return type(self)(self.chunks + later.chunks, self.logprobs + later.logprobs) if later.chunks else self


NO_DETAILS = PackedDetails()


class Extras(Struct, omit_defaults=True):
    """What most responses do not have."""

    tokens: PackedDetails = NO_DETAILS
    token_ids: list[int] = []
    parts: list[PackedPart] = []  # Empty if the response's text is all that it says.
    reasoning_tokens: int = 0
    stop_string: str | None = None
    times: EngineTimes | None = None  # In the last response only.
    # In the first response only.
    prompt: PackedDetails = NO_DETAILS
    prompt_ids: list[int] = []
    cached_tokens: int = 0
    timings: Timings | None = None


class PackedResponse(Struct, array_like=True, kw_only=True):
    request: int = 0  # Its number.
    index: int = 0  # Among the request's responses.
    text: str = ""
    prompt_tokens: int = 0
    new_tokens: int = 0
    finish_reason: str = ""  # Empty until the last response.
    extras: Extras | None = None
    error: str = ""  # With its code. It ends the request, after this response's text.
    # In place of all the above, and first on the call of a request that has a bundle_key: the id to cancel it by.
    opened: str = ""

    @property
    def is_last(self) -> bool:
        return bool(self.finish_reason or self.error)


class Detokenized(Struct):
    """The reply to the caller "text", as JSON."""

    text: str
    spellings: list[str]  # Each token as the vocabulary has it.

"""What the gateway and the ensemble tell each other, as MessagePack.

A model repository declares only the tensors of the release that wrote it. So these messages travel in two that every
release has: a request in `text_input`, and a response in `token_details`. Each further tensor would cost CPU time.
"""

from typing import Any, Self

from msgspec import Struct

from trireme.text.details import Timings, TokenDetail
from trireme.text.parsers.parts import Call, Content, Part, Thought

REQUEST_TENSOR = "text_input"
RESPONSE_TENSOR = "token_details"


class PackedRequest(Struct, array_like=True):
    fields: dict[str, Any]  # Those of its SamplingParams that differ from their defaults.
    with_ids: bool = False  # Whether Extras are to list the ids of the prompt and the answer.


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


class Extras(Struct, omit_defaults=True):
    """What most responses do not have."""

    tokens: list[TokenDetail] = []
    token_ids: list[int] = []
    parts: list[PackedPart] = []  # Empty if the response's text is all that it says.
    reasoning_tokens: int = 0
    stop_string: str | None = None
    # In the first response only.
    prompt: list[TokenDetail] = []
    prompt_ids: list[int] = []
    cached_tokens: int = 0
    timings: Timings | None = None


class PackedResponse(Struct, array_like=True):
    text: str
    prompt_tokens: int = 0
    new_tokens: int = 0
    finish_reason: str = ""  # Empty until the last response.
    extras: Extras | None = None


class Detokenized(Struct):
    """The reply to the caller "text", as JSON."""

    text: str
    spellings: list[str]  # Each token as the vocabulary has it.

"""The bodies of TGI's generation routes. In a response, a field that is UNSET is left out."""

from msgspec import UNSET, Struct, UnsetType
from pydantic import Field

from trireme.gateway.dialects.formats import Format
from trireme.gateway.http import Body


class Parameters(Body):
    adapter_id: str = ""
    best_of: int = Field(default=1, ge=1)
    decoder_input_details: bool = False
    details: bool = False
    do_sample: bool = False
    frequency_penalty: float = 0
    grammar: Format | None = None
    max_new_tokens: int | None = None
    repetition_penalty: float = 1
    return_full_text: bool | None = None
    seed: int | None = None
    stop: list[str] = []
    temperature: float = 1
    top_k: int = 0
    top_n_tokens: int = 0
    top_p: float = 1
    truncate: int | None = None
    typical_p: float = 1
    watermark: bool = False

    @property
    def is_sampled(self) -> bool:
        """As in TGI, a temperature or a filter turns sampling on, even without do_sample."""
        warped = self.temperature != 1 or self.top_k != 0 or self.top_p != 1 or self.typical_p != 1
        return (self.do_sample or warped) and self.temperature != 0


class GenerateRequest(Body):
    inputs: str
    parameters: Parameters = Parameters()
    stream: bool = False  # Only the route / reads it.


class PrefillToken(Struct):
    id: int
    text: str
    logprob: float | None


class Token(PrefillToken):
    special: bool


class Details(Struct, kw_only=True):
    """One sample of /generate."""

    generated_text: str | UnsetType = UNSET  # Only among best_of_sequences.
    finish_reason: str
    generated_tokens: int
    seed: int | None
    prefill: list[PrefillToken]
    tokens: list[Token]
    top_tokens: list[list[Token]] | UnsetType = UNSET
    best_of_sequences: list["Details"] | UnsetType = UNSET  # The samples that were not chosen.


class GenerateResponse(Struct):
    generated_text: str
    details: Details | UnsetType = UNSET


class StreamDetails(Struct):
    finish_reason: str
    generated_tokens: int
    seed: int | None
    input_length: int


class StreamResponse(Struct):
    """One event of /generate_stream."""

    index: int  # Of the token, counted from 1.
    token: Token
    top_tokens: list[Token] | UnsetType = UNSET
    generated_text: str | None = None  # In the last event only.
    details: StreamDetails | None = None  # In the last event only.

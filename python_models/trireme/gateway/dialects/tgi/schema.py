"""The bodies of TGI's generation routes. In a response, a field that is UNSET is left out."""

from msgspec import UNSET, Raw, Struct, UnsetType
from pydantic import Field

from trireme.config.sampling_defaults import SamplingDefaults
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
    min_p: float = 0  # TGI itself does not have it.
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
        warped = self.temperature != 1 or self.top_k != 0 or self.top_p != 1 or self.typical_p != 1 or self.min_p > 0
        return (self.do_sample or warped) and self.temperature != 0

    def apply_defaults(self, defaults: SamplingDefaults) -> None:
        """Fills the sampling fields that the request left out with the checkpoint's."""
        unset = {name: value for name, value in defaults.given().items() if name not in self.model_fields_set}
        if not unset:
            return
        samples = self.is_sampled
        if "do_sample" not in self.model_fields_set and defaults.temperature and self.temperature:
            samples = True
        for name, value in unset.items():
            setattr(self, name, value)
        self.do_sample = samples
        self.temperature = (self.temperature or 1) if samples else 0


class GenerateRequest(Body):
    inputs: str
    parameters: Parameters = Parameters()
    stream: bool = False  # Only the route / reads it.


class PrefillToken(Struct, gc=False):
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
    # These may be very long, and are encoded already.
    prefill: Raw  # A list of PrefillToken.
    tokens: Raw  # A list of Token.
    top_tokens: Raw | UnsetType = UNSET  # A list of Token for each token.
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

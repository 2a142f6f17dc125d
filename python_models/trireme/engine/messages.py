"""What goes into the engine, and what comes out of it. No torch here."""

from dataclasses import dataclass, field

from trireme.config.request import Request
from trireme.text.answer import Token


@dataclass
class Submit:
    """Adds a request to the engine."""

    id: str
    request: Request
    generated: list[int] = field(default_factory=list)  # Tokens from an earlier engine that has since died.
    # If the request may have killed that engine: how many of its next tokens are computed in steps of their own.
    probation: int = 0


@dataclass(slots=True)
class Update:
    """One sequence's next token, or the error that ended it."""

    id: str
    token: Token | None = None
    finish_reason: str = ""
    prompt_logprobs: list[Token] = field(default_factory=list)  # Sent with the first token only.
    queue_seconds: float | None = None  # Sent with the first token only.
    cached_tokens: int = 0  # Those of the prompt that came from the prefix cache. Sent with the first token only.
    error: str = ""
    mistake: bool = False  # Whether the request itself caused the error.


@dataclass(frozen=True)
class Load:
    """How busy the engine is."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0  # The share of the cache that live requests hold.
    snapshots: int = 0  # Recurrent states that the prefix cache keeps.
    # Since this engine started.
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    encoded_images: int = 0

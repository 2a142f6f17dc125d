"""The errors that users see. Each message gives the cause and the fix."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_LONGEST_MISSPELLING = 200  # Comparing takes time that grows with the square of this.
_CONTEXT_EXCEEDED = re.compile(r"The prompt\b.{0,50} \d+ (tokens|characters)\b.{0,80} max_(input|total)_tokens\b")


class TriremeError(Exception):
    """The base of Trireme's errors."""


class LoadError(TriremeError):
    """The checkpoint, the flags or the machine do not allow a start."""


class RequestError(TriremeError, ValueError):
    """A request is not valid. Other requests are unaffected."""


class EngineError(TriremeError, RuntimeError):
    """The engine failed for a reason that is not the user's mistake."""


def cause_of(error: Exception) -> str:
    """On one line. An error that is not a LoadError is named by its class, as its text may not say much."""
    cause = str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
    return " ".join(cause.split())


def prompt_too_long(
    length: int, max_input_tokens: int, max_total_tokens: int, max_tokens: int | None, in_characters: bool = False
) -> str:
    """The message for such a prompt. The length that it advises leaves room for the answer."""
    room = max_total_tokens - (max_tokens or 0)
    fitting = room if 0 < room < max_input_tokens else max_input_tokens
    if in_characters:
        cause = f"{length} characters, more than max_input_tokens {max_input_tokens} can hold"
    else:
        cause = f"{length} tokens, and max_input_tokens is {max_input_tokens}"
    return f"The prompt (text_input, messages or input_ids) has {cause}. Shorten it, or set truncate to {fitting}."


def exceeds_context(message: str) -> bool:
    """Whether a RequestError says that the prompt, alone or with max_tokens, is too long for the context.

    Only an error's text gets through Triton.
    """
    return _CONTEXT_EXCEEDED.match(message) is not None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A suggestion to append to an error, with its leading space. Empty if no known name is close."""
    if len(name) > _LONGEST_MISSPELLING:
        return ""
    return "".join(f" Did you mean {match}?" for match in get_close_matches(name, list(known), n=1))

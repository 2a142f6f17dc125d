"""The errors that users see. Each message gives the cause and the fix."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_CONTEXT_EXCEEDED = re.compile(r"The prompt\b.{0,50} \d+ (tokens|characters)\b.{0,80} max_(input|total)_tokens\b")


class TriremeError(Exception):
    """The base of Trireme's errors."""


class LoadError(TriremeError):
    """The checkpoint, the flags or the machine do not allow a start."""


class RequestError(TriremeError, ValueError):
    """A request is not valid. Other requests are unaffected."""


class EngineError(TriremeError, RuntimeError):
    """The engine failed for a reason that is not the user's mistake."""


def exceeds_context(message: str) -> bool:
    """Whether a RequestError says that the prompt, alone or with max_tokens, is too long for the context.

    Only an error's text gets through Triton.
    """
    return _CONTEXT_EXCEEDED.match(message) is not None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A suggestion to append to an error, with its leading space. Empty if no known name is close."""
    return "".join(f" Did you mean {match}?" for match in get_close_matches(name, list(known), n=1))

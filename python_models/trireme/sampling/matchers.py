"""Makes and advances llguidance's matchers, without holding the interpreter's lock. No torch here."""

import os
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The engine also runs without llguidance, until a request has a grammar.
    from llguidance import LLMatcher, LLTokenizer

# llguidance compiles recursively, with up to 3 KB of stack for each rule or bracket, and a full stack ends the process.
COMPILER_STACK_BYTES = 1 << 30
_MOST_LEVELS = 200_000
_LEVEL_MARKS = "([\n\r\\"  # In JSON, an escape may stand for any of the others.
_MOST_CHARACTERS = 4 << 20
_CONSUMER_STACK_BYTES = 8 << 20  # As other threads have.


def excess_of(source: str) -> str:
    """Why a grammar in llguidance's form is too large to compile, or "" if it is not."""
    if len(source) > _MOST_CHARACTERS:
        return f"its grammar has {len(source)} characters, and may have {_MOST_CHARACTERS}"
    if (levels := sum(map(source.count, _LEVEL_MARKS))) > _MOST_LEVELS:
        return f"its grammar has {levels} lines, brackets and escapes, and may have {_MOST_LEVELS}"
    return ""


def new_matcher(vocabulary: "LLTokenizer", source: str) -> "LLMatcher":
    import llguidance

    # An optional property takes four items of a row. Look-aheads in a pattern of bounded length take the fuel.
    limits = llguidance.LLParserLimits(max_items_in_row=20_000, step_lexer_fuel=2_000_000, verbose_errors=False)
    return llguidance.LLMatcher(vocabulary, source, log_level=0, limits=limits)


def consume(matcher: "LLMatcher", tokens: Iterable[int]) -> bool:
    """Advances the matcher. Returns False, and leaves it in its error state, if it does not allow the tokens."""
    if not hasattr(_this_thread, "consumer"):
        _this_thread.consumer = _Consumer()
    return all(_this_thread.consumer.consume(matcher, token) for token in tokens)


class _Consumer:
    """One token of an ambiguous grammar can take seconds, and a matcher's own methods keep the lock for all of them.

    LLExecutor lets go of it, but only for a batch. So each matcher goes with a second one, which has no work.
    """

    def __init__(self) -> None:
        import llguidance

        os.environ.setdefault("RUST_MIN_STACK", str(_CONSUMER_STACK_BYTES))
        self._executor = llguidance.LLExecutor(num_threads=1)
        self._idle = new_matcher(llguidance.LLTokenizer("byte"), "")

    def consume(self, matcher: "LLMatcher", token: int) -> bool:
        return self._executor.consume_token_par([(matcher, token), (self._idle, 0)])[0]


_this_thread = threading.local()

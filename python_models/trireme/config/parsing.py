"""What the tokenizer decides about a chat's answer, for the parsers in the engine and in the detokenizer."""

from dataclasses import dataclass

from trireme.config.errors import RequestError

_MOST_TOOLS = 10_000


@dataclass(frozen=True)
class Parsing:
    tools: dict[str, dict[str, list[str]]]  # The functions that may be called, with their arguments' possible types.
    must_call: bool = False
    parallel_calls: bool = True
    has_guide: bool = False  # The request has a grammar of its own, which holds the answer after any reasoning.
    needs_grammar: bool = False  # If not, a request whose grammar llguidance refuses is served without it.
    starts_thinking: bool = False  # The prompt ends inside reasoning.
    may_think: bool = False  # The prompt leaves it to the model whether to begin with reasoning.
    continues: bool = False  # The prompt ends inside the text of a message.
    earlier_calls: int = 0  # In the chat so far. Only counted for a format that numbers its calls.

    @property
    def holds_answer(self) -> bool:
        """Whether all that follows the reasoning is held to the grammar, and not only the calls."""
        return self.must_call or self.has_guide

    def check(self) -> None:
        """Raises RequestError if the parsers cannot take it."""
        if len(self.tools) > _MOST_TOOLS:
            raise RequestError(f"tools may hold {_MOST_TOOLS} functions, not {len(self.tools)}. Send fewer.")
        if not all(name.strip() for name in self.tools):
            raise RequestError("Each of tools needs a name.")
        if self.earlier_calls < 0:
            raise RequestError(f"earlier_calls must be at least 0, not {self.earlier_calls}.")

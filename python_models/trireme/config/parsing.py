"""What the tokenizer decides about a chat's answer, for the parsers in the engine and in the detokenizer."""

from dataclasses import dataclass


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

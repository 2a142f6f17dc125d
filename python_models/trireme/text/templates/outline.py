"""A chat without its words. Chats with the same outline need the same rewrites, so each outline is probed once."""

from dataclasses import dataclass, replace
from itertools import count
from typing import Self

from trireme.text.messages import Message
from trireme.text.templates import samples

_SEVERAL = 2  # More calls or results than this teach nothing new.
_MAX_STEPS = 64
_MAX_ROLE = 64  # Characters.
_FIRST_TEXT = 80_000_000


@dataclass(frozen=True)
class Step:
    """A message, and the results that follow it."""

    role: str
    previous_speaker: str  # The role of the last message before it that has no calls.
    has_text: bool
    has_reasoning: bool
    calls: int
    results: int = 0


@dataclass(frozen=True)
class Outline:
    steps: tuple[Step, ...]
    # These hold for all calls and results of the chat.
    has_ids: bool
    ids_of_nine: bool
    ids_match: bool
    has_types: bool
    named_results: bool
    anonymous_callers: bool
    object_arguments: bool

    @classmethod
    def of(cls, chat: list[Message]) -> Self:
        callers = [message for message in chat if "tool_calls" in message]
        calls = [call for message in callers for call in message["tool_calls"]]
        results = [message for message in chat if message["role"] == "tool"]
        call_ids = [call.get("id") for call in calls]
        result_ids = [result.get("tool_call_id") for result in results]
        return cls(
            _shortened(_steps(chat)),
            has_ids=all(isinstance(id, str) for id in call_ids + result_ids),
            ids_of_nine=all(len(str(id)) == 9 for id in call_ids + result_ids),
            ids_match=set(map(str, result_ids)) <= set(map(str, call_ids)),
            has_types=all(call.get("type") == "function" for call in calls),
            named_results=all("name" in result for result in results),
            anonymous_callers=not any("name" in message for message in callers),
            object_arguments=all(isinstance(call["function"].get("arguments", {}), dict) for call in calls),
        )

    def sample(self) -> tuple[list[Message], dict[str, str]]:
        """A chat with this outline, and the texts that its prompt must have, each with its message's role."""
        texts: dict[str, str] = {}
        ids = (f"{number:09}" if self.ids_of_nine else f"call_{number}" for number in count())

        def text(role: str) -> str:
            texts[new := str(_FIRST_TEXT + len(texts))] = role
            return new

        chat = []
        for step in self.steps:
            message: Message = {"role": step.role, "content": text(step.role) if step.has_text else ""}
            if step.has_reasoning:  # A template may drop it.
                message |= samples.REASONING
            step_ids = [next(ids) for _ in range(_SEVERAL)]
            if step.calls:
                message["tool_calls"] = [self._call(id, text(step.role)) for id in step_ids[: step.calls]]
                message |= {} if self.anonymous_callers else {"name": "agent"}
            chat += [message, *(self._result(id, text("tool")) for id in step_ids[: step.results])]
        return chat, texts

    def _call(self, id: str, argument: str) -> Message:
        arguments = {"place": argument} if self.object_arguments else argument
        call: Message = {"function": {"name": "look", "arguments": arguments}}
        return call | ({"id": id} if self.has_ids else {}) | ({"type": "function"} if self.has_types else {})

    def _result(self, id: str, text: str) -> Message:
        result = {"role": "tool", "content": text} | ({"name": "look"} if self.named_results else {})
        return result | ({"tool_call_id": id if self.ids_match else "x" + id[1:]} if self.has_ids else {})


def _steps(chat: list[Message]) -> list[Step]:
    steps: list[Step] = []
    speaker = ""
    for message in chat:
        if message["role"] == "tool" and steps:
            steps[-1] = replace(steps[-1], results=min(steps[-1].results + 1, _SEVERAL))
            continue
        role = message["role"][:_MAX_ROLE]
        calls = min(sum("name" in call["function"] for call in message.get("tool_calls", ())), _SEVERAL)
        steps.append(Step(role, speaker, bool(message["content"]), bool(message.get("reasoning_content")), calls))
        speaker = speaker if calls else role
    return steps


def _shortened(steps: list[Step]) -> tuple[Step, ...]:
    """Cuts out each stretch that leads back to the step it began at, and has no new pair of neighbours."""
    kept = steps[:1]
    pairs = set()
    newest = 0  # The index of the last step that made a new pair.
    for step in steps[1:]:
        if (kept[-1], step) not in pairs:
            pairs.add((kept[-1], step))
            newest = len(kept)
        elif step in kept[newest:]:
            del kept[kept.index(step, newest) :]
        kept.append(step)
    if len(kept) > _MAX_STEPS:  # So that probing stays quick, whatever is sent.
        del kept[_MAX_STEPS // 2 : -_MAX_STEPS // 2]
    return tuple(kept)

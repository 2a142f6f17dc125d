"""Finds the mildest rewrites under which a template renders all of a chat."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cache, lru_cache, partial

from trireme.text.messages import Message, Tool
from trireme.text.templates import rewrites, samples
from trireme.text.templates.conventions import Template
from trireme.text.templates.outline import Outline
from trireme.text.templates.rewrites import CallWriter, Chat

log = logging.getLogger(__name__)

_Rewrite = Callable[[Chat], Chat]
_SYSTEM = [
    rewrites.developer_as_system,
    rewrites.one_opening_system,
    rewrites.later_system_as_user,
    rewrites.system_into_user,
]
_TEXT_BESIDE_CALLS: list[list[_Rewrite]] = [
    [],
    [rewrites.text_as_reasoning],
    [rewrites.old_text_before_calls, rewrites.text_as_reasoning],
    [rewrites.text_before_calls],
]
_TURNS = [rewrites.joined_neighbours, rewrites.alternating]
_KNOWN_ROLES = (*rewrites.SYSTEM_ROLES, "user", "assistant", "tool")


@dataclass(frozen=True)
class Fit:
    """How far to rewrite each side of a chat. 0 leaves it as it is. The sides that matter most come first."""

    tools_as_text: int = 0
    calls_as_text: int = 0
    results_as_text: int = 0
    one_call_a_turn: int = 0
    text_beside_calls: int = 0  # An index into _TEXT_BESIDE_CALLS.
    system: int = 0  # So many of _SYSTEM.
    turns: int = 0  # So many of _TURNS.
    numbered_calls: int = 0
    named_results: int = 0
    arguments_as_objects: int = 0
    empty_reasoning: int = 0

    def apply(self, chat: Chat, tools: list[Tool], write_calls: CallWriter) -> tuple[Chat, list[Tool]]:
        steps: list[_Rewrite] = [*_SYSTEM[: self.system]]
        steps += [rewrites.numbered_calls] * self.numbered_calls
        steps += [rewrites.named_results] * self.named_results
        steps += [rewrites.arguments_as_objects] * self.arguments_as_objects
        steps += [rewrites.one_call_a_turn] * self.one_call_a_turn
        steps += [partial(rewrites.calls_as_text, write_calls=write_calls)] * self.calls_as_text
        steps += _TEXT_BESIDE_CALLS[self.text_beside_calls]
        steps += [rewrites.results_as_text] * self.results_as_text
        if tools and self.tools_as_text:
            steps.append(partial(rewrites.tools_as_text, tools=tools, write_calls=write_calls))
            tools = []
        steps += _TURNS[: self.turns]
        steps += [rewrites.empty_reasoning] * self.empty_reasoning
        for step in steps:
            chat = step(chat)
        return chat, tools


# Only the user and the assistant speak, in turn and in plain text.
PLAINEST = replace(
    Fit(*[1] * len(fields(Fit))), text_beside_calls=len(_TEXT_BESIDE_CALLS) - 1, system=len(_SYSTEM), turns=len(_TURNS)
)


def fit_of(template: Template, chat: list[Message], has_tools: bool, least: Fit) -> Fit:
    """Rewrites at least as much as `least`. Raises ValueError for a made-up role that the template would drop."""
    return _search(template, Outline.of(chat), has_tools, least)


@lru_cache(maxsize=512)
def _search(template: Template, outline: Outline, has_tools: bool, least: Fit) -> Fit:
    """Starts from the plainest chat, since one fault can hide another, and takes back each rewrite that it can."""
    chat, texts = outline.sample()
    tools = samples.tools() if has_tools else []
    if has_tools and template.shows_tools:
        texts[samples.TOOL_NAME] = "system"

    @cache
    def lost(fit: Fit) -> set[str] | None:
        """None if the template fails."""
        prompt = template.attempt(*fit.apply(chat, tools, rewrites.write_json_lines))
        if not prompt or _answers_early(chat, prompt):
            return None
        return {text for text in texts if text not in prompt}

    if not texts or lost(least) == set():
        return least
    unavoidable = lost(PLAINEST)
    if unavoidable is None:  # The real chat may have what the template misses. If not, its error says what.
        return least

    def keeps_enough(fit: Fit) -> bool:
        missing = lost(fit)
        return missing is not None and missing <= unavoidable

    fit = least if keeps_enough(least) else PLAINEST
    for side in fields(Fit):
        levels = range(getattr(least, side.name), getattr(fit, side.name))
        milder = [replace(fit, **{side.name: level}) for level in levels]
        fit = next(filter(keeps_enough, milder), fit)
    _report({texts[text] for text in lost(fit) or ()})
    return fit


def _answers_early(chat: Chat, prompt: str) -> bool:
    """Whether the text beside the last calls comes after their results. Gemma 4 ends the turn with it then."""
    caller = next((message for message in reversed(chat) if message["role"] != "tool"), {})
    if chat[-1]["role"] != "tool" or "tool_calls" not in caller or not caller["content"]:
        return False
    return prompt.find(caller["content"]) > prompt.find(chat[-1]["content"]) >= 0


def _report(roles: set[str]) -> None:
    """`roles` have text that the template leaves out in any form."""
    if unknown := sorted(roles.difference(_KNOWN_ROLES)):
        raise ValueError(f"it has no role {unknown[0]!r}. Use one of {', '.join(_KNOWN_ROLES)}.")
    if roles:
        log.warning("The chat template leaves out messages of the %s, in any form", " and the ".join(sorted(roles)))

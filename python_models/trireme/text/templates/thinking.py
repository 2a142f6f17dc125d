"""Passes `reasoning_effort` and `enable_thinking` to a template under the names and values that it knows."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from trireme.text.templates import samples
from trireme.text.templates.conventions import Template

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_EFFORTS = ("low", "medium", "high")
_EFFORT_NAMES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_OTHER_WORDS = {"no_think": "none"}
_NONSENSE = "nonsensical"


class _Switch(NamedTuple):
    name: str
    on: Any
    off: Any


_SWITCHES = (
    _Switch("enable_thinking", True, False),
    _Switch("thinking", True, False),
    _Switch("reasoning", True, False),
    _Switch("disable_reasoning", False, True),
    _Switch("thinking_mode", "enabled", "disabled"),
    _Switch("thinking_mode", "thinking", "chat"),
    _Switch("thinking_option", "on", "off"),
    _Switch("thinking_budget", -1, 0),
)


@dataclass(frozen=True)
class Thinking:
    """The variables that make a difference to how a template's model thinks."""

    switches: list[_Switch]
    effort_name: str | None
    efforts: dict[str, str]  # The template's word for each effort that it knows.
    off_by_default: bool  # Without an effort, it renders as for "none".

    @classmethod
    def probe(cls, template: Template) -> Self:
        def prompt(name: str, value: Any) -> str:
            return template.attempt([samples.QUESTION], **{name: value})

        switches = []
        for switch in (each for each in _SWITCHES if each.name in template.program.variables):
            on, off = prompt(switch.name, switch.on), prompt(switch.name, switch.off)
            if on and off and on != off:
                switches.append(switch)
        name = next((name for name in _EFFORT_NAMES if name in template.program.variables), None)
        if name is None:
            return cls(switches, None, {}, False)
        efforts = _known_efforts(template, name, {switch.name: switch.on for switch in switches[:1]})
        off_by_default = "none" in efforts and prompt(name, efforts["none"]) == template.attempt([samples.QUESTION])
        return cls(switches, name, efforts, off_by_default)

    def variables(self, effort: str, given: dict[str, Any]) -> dict[str, Any]:
        """Adds to the request's `chat_template_kwargs`, which win where they name a variable of the template."""
        if given.get("reasoning_effort") in _EFFORTS:
            effort = given["reasoning_effort"]
        thinks = self._thinks(effort, given)
        if thinks is None:
            return given
        added = {}
        if self.switches and not any(switch.name in given for switch in self.switches):
            switch = self.switches[0]
            added[switch.name] = switch.on if thinks else switch.off
        if not thinks:
            effort = "none" if "none" in self.efforts or not self.switches else ""
        elif effort in ("", "none"):
            effort = "medium" if self.off_by_default else ""
        if effort and self.effort_name and self.efforts:
            added[self.effort_name] = self._nearest(effort)
        return added | given

    def _thinks(self, effort: str, given: dict[str, Any]) -> bool | None:
        """None if the request does not say."""
        for switch in (*self.switches, _SWITCHES[0]):
            if given.get(switch.name) is not None:
                return bool(given[switch.name] != switch.off)
        return effort != "none" if effort else None

    def _nearest(self, effort: str) -> str:
        """Of two that are as near, the higher. Only "none" may turn thinking off."""
        known = [each for each in reversed(_EFFORTS) if each in self.efforts and (each != "none" or effort == "none")]
        nearest = min(known, key=lambda each: abs(_EFFORTS.index(each) - _EFFORTS.index(effort)), default=None)
        return self.efforts[nearest] if nearest else effort


def _known_efforts(template: Template, name: str, switched_on: dict[str, Any]) -> dict[str, str]:
    """Those that it treats differently from nonsense. If it takes nonsense too, its model knows the usual ones."""

    def prompt(word: str) -> str:
        return template.attempt([samples.QUESTION], **switched_on, **{name: word})

    nonsense = prompt(_NONSENSE)
    known = {}
    for word in (*_OTHER_WORDS, *_EFFORTS):
        text = prompt(word).lower()
        if text and (word in _USUAL_EFFORTS or text != nonsense.lower().replace(_NONSENSE, word)):
            known[_OTHER_WORDS.get(word, word)] = word
    return known

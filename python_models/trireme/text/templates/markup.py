"""Which of a tokenizer's added tokens each part of a chat must not be able to write."""

import re
from collections.abc import Mapping

from trireme.text.control_tokens import Marker
from trireme.text.messages import REASONING_KEYS, Message
from trireme.text.templates import samples
from trireme.text.templates.conventions import Template
from trireme.text.templates.rewrites import SYSTEM_ROLES, CallWriter

_BRACKET = re.compile(r"[<\[|\N{FULLWIDTH VERTICAL LINE}]")
_ABOUT_THINKING = re.compile("think|thought|reason", re.IGNORECASE)


class Markup:
    """No text may write a special token, or one that the template parts turns with, such as DeepSeek's for the user.

    The template's other added tokens, such as <think> and <tool_call>, are left to the system and the assistant.
    """

    def __init__(self, template: Template, added_tokens: Mapping[str, bool], write_calls: CallWriter) -> None:
        """`added_tokens` says of each whether it is special."""
        special = {token for token, is_special in added_tokens.items() if is_special}
        # Words and runs of spaces are added tokens too in some vocabularies.
        tags = {token for token in added_tokens if _BRACKET.search(token) and re.search(r"\w", token)}
        answer = samples.ANSWER | samples.REASONING
        turns = template.attempt([samples.QUESTION, answer, samples.QUESTION])
        turns += template.attempt([samples.SYSTEM, samples.QUESTION])
        # Some templates put their tokens together from pieces, so the source does not show them all.
        written = turns + template.program.source + template.attempt(samples.tool_loop(), samples.tools())
        written += write_calls([(samples.TOOL_NAME, samples.ARGUMENTS)])
        of_turns = {tag for tag in tags if tag in turns and not _ABOUT_THINKING.search(tag)}
        deleted = template.program.deleted_texts
        self.strict = Marker(special | {tag for tag in tags if tag in written}, deleted)
        self._lenient = Marker(special | of_turns, deleted)

    def mark(self, message: Message) -> Message:
        is_trusted = message["role"] in (*SYSTEM_ROLES, "assistant")
        prose = self._lenient if is_trusted else self.strict
        marked = {
            self.strict.mark(key): (prose if key in ("content", *REASONING_KEYS) else self.strict).mark(value)
            for key, value in message.items()
        }
        return marked | {"content": prose.seal(marked["content"])}

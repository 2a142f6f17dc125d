"""The file that convert.py writes in a child process, and tokenizer.py reads."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ConvertedTokenizer:
    """A tokenizer as transformers has set it up, with what else the server needs to know of it."""

    tokenizer: str  # The text of a tokenizer.json.
    chat_template: str | None
    tool_template: str | None  # Some checkpoints have a second template, for chats with tools.
    special_tokens: dict[str, Any]  # Variables for the templates, such as bos_token.
    eos_token_id: int | None
    split_special_tokens: bool
    longest_token: int  # In characters.
    separator_ids: list[int]  # Added tokens at which the text is cut. See convert._keep_whitespace().
    image_template: str | None = None  # The processor's, if that is not the tokenizer's.

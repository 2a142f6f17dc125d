"""The checkpoint's tokenizer and chat template, without transformers in this process."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any, TypeVar

import tokenizers

from trireme.checkpoint.ask_transformers import cached_answer
from trireme.config.errors import RequestError
from trireme.config.limits import parse_json
from trireme.config.request import PROMPT_FIELDS, Limits, Request, SamplingParams
from trireme.text.chat import ChatTemplate
from trireme.text.grammar import grammar_of

_CHARACTERS_PER_TOKEN = 16  # Allowed at the least, as a normaliser may drop some.
Item = TypeVar("Item")


@dataclass(frozen=True)
class _Converted:
    tokenizer: str
    chat_template: str | None
    tool_template: str | None
    special_tokens: dict[str, Any]
    eos_token_id: int | None
    split_special_tokens: bool
    longest_token: int
    separator_ids: list[int]


def converted(files: list[Path], family: str, trust_remote_code: bool = False) -> Path:
    """Converts a tokenizer, once for each content. The family picks its class when the files do not."""
    folder = files[0].parent
    files = [*files, *(sorted(folder.glob("*.py")) if trust_remote_code else ())]
    return cached_answer(
        "trireme.text.convert",
        files,
        [family, str(trust_remote_code), *(file.name for file in files)],
        doing="Converting the tokenizer",
        failure=f"transformers cannot load the tokenizer in {folder} ({{}}). "
        "Restore its files, or pass --tokenizer with another Hub id or folder.",
    )


class Tokenizer:
    def __init__(self, path: Path, continues_prompts: bool = True, chat_template: str | None = None) -> None:
        """`path` comes from converted(). An encoder-decoder model's answer does not continue its prompt."""
        self.continues_prompts = continues_prompts
        stored = _Converted(**json.loads(path.read_bytes()))
        self._backend = tokenizers.Tokenizer.from_str(stored.tokenizer)
        self._backend.encode_special_tokens = stored.split_special_tokens
        own, for_tools = (chat_template, None) if chat_template else (stored.chat_template, stored.tool_template)
        self._template = ChatTemplate(own, stored.special_tokens, for_tools)
        self._longest_token = stored.longest_token
        self._separators = frozenset(stored.separator_ids)
        self.eos_token_id = stored.eos_token_id

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(id for id, token in self._backend.get_added_tokens_decoder().items() if token.special)

    @property
    def size(self) -> int:
        return int(self._backend.get_vocab_size())

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def undecodable_ids(self, vocab_size: int) -> list[int]:
        """Models often have more rows than their tokenizer has tokens."""
        return [id for id in range(vocab_size) if self._backend.id_to_token(id) is None]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)  # No offsets.
        return list(encoding.ids)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        if not self._separators:
            return str(self._backend.decode(ids, skip_special_tokens=skip_special_tokens))
        # Each run between separators was encoded alone, with a leading space that was not in the text.
        parts = []
        for separates, run in groupby(ids, self._separators.__contains__):
            if separates:
                parts += [self._backend.id_to_token(id) or "" for id in run]
            else:
                parts.append(self._backend.decode([*run], skip_special_tokens=skip_special_tokens))
        return "".join(parts)

    def tokenize(self, fields: SamplingParams, limits: Limits) -> Request:
        bias, grammar = _bias(fields.logit_bias), grammar_of(fields)
        if (text := self._text(fields)) is None:
            prompt = list(fields.input_ids or ())
        else:
            prompt = self.encode(self._bounded(text, fields, limits), add_special_tokens=fields.messages is None)
        prompt = self._truncated(prompt, fields)
        spellings = sorted(
            {text for word in fields.bad_words for text in (word, " " + word.lstrip() if word.strip() else word)}
        )
        banned = [ids for text in spellings if (ids := self.encode(text, add_special_tokens=False))]
        fields = replace(fields, text_input=None, messages=None, input_ids=None, tools=None)
        return Request(prompt, replace(fields, logit_bias="", guided_decoding_guide=""), banned, bias, grammar)

    def spans(self, fields: SamplingParams) -> tuple[str, list[tuple[int, int, int]]]:
        """The prompt's text, and each token's id with the characters at which it starts and stops."""
        text = self._text(fields) or ""
        [encoding] = self._backend.encode_batch([text], add_special_tokens=fields.messages is None)
        spans = [(id, *span) for id, span in zip(encoding.ids, encoding.offsets, strict=True)]
        return text, self._truncated(spans, fields)

    def _truncated(self, tokens: list[Item], fields: SamplingParams) -> list[Item]:
        """A BOS that was added stays, as many models talk nonsense without it."""
        if not fields.truncate or len(tokens) <= fields.truncate:
            return tokens
        added = self._backend.encode("a").special_tokens_mask if fields.text_input is not None else []
        lead = min(len([*takewhile(bool, added)]), fields.truncate - 1)
        return tokens[:lead] + tokens[lead - fields.truncate :]

    def _text(self, fields: SamplingParams) -> str | None:
        given = [name for name in PROMPT_FIELDS if getattr(fields, name) is not None]
        if len(given) != 1:
            raise RequestError(
                f"Send exactly one of {', '.join(PROMPT_FIELDS)}; this request has {' and '.join(given) or 'none'}."
            )
        if fields.tools and fields.messages is None:
            raise RequestError("tools go into the chat template. Send messages with them.")
        return fields.text_input if fields.messages is None else self._template.render(fields.messages, fields.tools)

    def _bounded(self, text: str, fields: SamplingParams, limits: Limits) -> str:
        """Encoding megabytes would hold up every other request, only to show that they cannot fit."""
        longest = (limits.max_input_tokens + 1) * max(self._longest_token, _CHARACTERS_PER_TOKEN)
        if len(text) > longest and not fields.truncate:
            raise RequestError(
                f"The prompt (text_input or messages) has {len(text)} characters, more than max_input_tokens "
                f"{limits.max_input_tokens} can hold. Shorten it, or set truncate."
            )
        return text[-longest:]


def _bias(text: str) -> dict[int, float]:
    example = '{"42": -100}'
    given = parse_json("logit_bias", text or "{}", example)
    if not isinstance(given, dict) or not all(
        re.fullmatch("[0-9]{1,9}", id) and type(bias) in (int, float) and -100 <= bias <= 100
        for id, bias in given.items()
    ):
        raise RequestError(f"logit_bias must give token ids a number from -100 to 100, like {example}.")
    return {int(id): float(bias) for id, bias in given.items()}

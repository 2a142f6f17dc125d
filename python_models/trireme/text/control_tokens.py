"""Keeps a chat's text from being encoded as the tokens that give a prompt its structure.

Where a client's text spells such a token, a mark is put inside it before the template runs. The mark is a random
number, which no input holds and which survives quoting and trimming. The tokenizer does not find a token that has a
mark in it, and deletes the mark before it encodes the rest as text.
"""

import re
import secrets
from bisect import bisect_right
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Any, Self

import tokenizers
from tokenizers import normalizers

from trireme.text.details import TokenSpan

MARK = str(10**15 + secrets.randbelow(9 * 10**15))


@dataclass(frozen=True)
class Prompt:
    """A prompt's text, and the positions in it that no control token may span."""

    text: str
    breaks: list[int] = field(default_factory=list)
    continued: str | None = None  # The text of the last message, if the prompt ends inside it.
    # For each image of a chat: the URL in its part, or None if it is the next of the request's `images`.
    image_urls: tuple[str | None, ...] = ()

    @classmethod
    def unmarked(cls, marked: str) -> Self:
        """With a break for each mark."""
        pieces = marked.split(MARK)
        return cls("".join(pieces), list(accumulate(map(len, pieces[:-1]))))

    def tail(self, characters: int) -> Self:
        cut = max(len(self.text) - characters, 0)
        return type(self)(self.text[cut:], [position - cut for position in self.breaks if position > cut])

    def marked(self) -> str:
        return MARK.join(self.text[start:stop] for start, stop in pairwise([0, *self.breaks, len(self.text)]))


class Marker:
    """Marks the spellings of some tokens."""

    def __init__(self, tokens: Collection[str], deleted: Collection[str] = ()) -> None:
        """`deleted` are texts that the template deletes, which joins what was on either side of them."""
        self.tokens = sorted(token for token in tokens if len(token) > 1)
        self._deleted = sorted(text for text in deleted if text.strip())
        # Each matches only a token's first character, so that tokens which overlap are all found.
        starts = [f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _by_first_character(self.tokens)]
        self._start = re.compile("|".join(starts) or "(?!)")
        self._first_characters = {token[0] for token in self.tokens}
        self._beginnings = {token[:length] for token in self.tokens for length in range(1, len(token))}
        self._longest = max(map(len, self.tokens), default=0)

    def mark(self, value: Any) -> Any:
        """A copy of a JSON value, with marks in all its strings and keys."""
        if isinstance(value, str):
            return self._mark_text(value)
        if isinstance(value, list | tuple):
            return type(value)(map(self.mark, value))
        if isinstance(value, dict):
            return {self._mark_text(key): self.mark(item) for key, item in value.items()}
        return value

    def seal(self, text: str) -> str:
        """Marks the end of a text that stops inside a token, as the template may write another text right after it."""
        end = len(text.rstrip())
        for start in range(max(end - self._longest, 0), end):
            if text[start] in self._first_characters and text[start:end] in self._beginnings:
                return text[:end] + MARK + text[end:]
        return text

    def prompt(self, marked: str) -> Prompt:
        """Takes the marks out of what a template rendered."""
        prompt = Prompt.unmarked(marked)
        if prompt.breaks and len(self._start.findall(prompt.text)) == len(self._start.findall(marked)):
            return Prompt(prompt.text)
        return prompt

    def _mark_text(self, text: str) -> str:
        text = self._start.sub(rf"\g<0>{MARK}", text)
        if any(each in text for each in self._deleted):
            remains = text
            for each in self._deleted * len(self._deleted):  # In whatever order the template deletes them.
                remains = remains.replace(each, "")
            if self._start.search(remains):
                return text.translate({ord(first): first + MARK for first in self._first_characters})
        return text


class MarkedEncoder:
    """Encodes a prompt that has breaks. It has a tokenizer of its own, so that no thread changes a shared one."""

    def __init__(self, backend: tokenizers.Tokenizer, control_tokens: Collection[str]) -> None:
        self._original = backend
        self._control_tokens = frozenset(control_tokens)

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        original = self._original
        backend = tokenizers.Tokenizer(original.model)  # The vocabulary is shared, not copied.
        unmark = normalizers.Replace(MARK, "")
        backend.normalizer = normalizers.Sequence([unmark, original.normalizer]) if original.normalizer else unmark
        backend.pre_tokenizer = original.pre_tokenizer
        backend.post_processor = original.post_processor
        backend.encode_special_tokens = original.encode_special_tokens
        added = [token for _, token in sorted(original.get_added_tokens_decoder().items())]
        backend.add_tokens([self._found_before_normalizing(token) for token in added])
        return backend

    def _found_before_normalizing(self, token: tokenizers.AddedToken) -> tokenizers.AddedToken:
        if token.content not in self._control_tokens:
            return token
        kept = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
        return tokenizers.AddedToken(token.content, normalized=False, **kept)

    def spans(self, prompt: Prompt, add_special_tokens: bool) -> Iterator[TokenSpan]:
        marked = prompt.marked()
        [encoding] = self._backend.encode_batch([marked], add_special_tokens=add_special_tokens)
        mark_ends = [position + len(MARK) * number for number, position in enumerate(prompt.breaks, 1)]

        def unmarked(offset: int) -> int:
            passed = bisect_right(mark_ends, offset)
            offset -= len(MARK) * passed
            return min(offset, prompt.breaks[passed]) if passed < len(mark_ends) else offset

        tokens = {self._backend.token_to_id(token): token for token in self._control_tokens}
        for id, start, stop in spans_of(encoding):
            span = TokenSpan(id, unmarked(start), unmarked(stop))
            is_forged = id in tokens and MARK in marked[start:stop]
            yield from self._spelled_out(tokens[id], span) if is_forged else [span]

    def _spelled_out(self, token: str, span: TokenSpan) -> list[TokenSpan]:
        """A Unigram vocabulary has its special tokens among its ordinary pieces, and finds them even in text."""
        return [
            TokenSpan(piece.id, span.start + index, span.start + index + 1)
            for index, character in enumerate(token)
            for piece in self._backend.model.tokenize(character)
        ]


def spans_of(encoding: tokenizers.Encoding) -> Iterator[TokenSpan]:
    """One by one, as `encoding.offsets` would hold the interpreter's lock until it had made them all."""
    for index, id in enumerate(encoding.ids):
        yield TokenSpan(id, *(encoding.token_to_chars(index) or (0, 0)))


def _by_first_character(words: list[str]) -> list[tuple[str, list[str]]]:
    """`words` are sorted."""
    return [(first, [word[1:] for word in group]) for first, group in groupby(words, lambda word: word[0])]


def _any_of(words: list[str]) -> str:
    """A pattern in the form of a trie, so that a thousand tokens take no longer to look for than a few."""
    if "" in words:
        return ""
    branches = [re.escape(first) + _any_of(rests) for first, rests in _by_first_character(words)]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"

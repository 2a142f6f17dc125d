"""The checkpoint's tokenizer and chat template, without transformers in this process."""

import hashlib
import logging
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import tokenizers
from filelock import FileLock

from trireme import host
from trireme.errors import LoadError, RequestError
from trireme.request import PROMPT_FIELDS, Fields, Request
from trireme.text.chat import ChatTemplate

log = logging.getLogger(__name__)


class _Converted(msgspec.Struct):
    tokenizer: str
    chat_template: str | None
    special_tokens: dict[str, Any]
    eos_token_id: int | None
    split_special_tokens: bool


def converted(files: list[Path], family: str) -> Path:
    """Converts a tokenizer, once for each content. The family picks its class when the files do not."""
    digest = hashlib.sha256(f"{version('transformers')} {family}".encode())
    for file in [Path(__file__).with_name("convert.py"), *files]:
        digest.update(file.name.encode() + file.read_bytes())
    path = host.cache_folder("tokenizers") / f"{digest.hexdigest()[:32]}.json"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            log.info("Converting the tokenizer; later starts skip this")
            command = [host.python(), "-P", "-m", "trireme.text.convert", str(files[0].parent), str(path)]
            result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
            if result.returncode:
                cause = (result.stderr.strip().splitlines() or [f"exit code {result.returncode}"])[-1]
                raise LoadError(
                    f"transformers cannot load the tokenizer in {files[0].parent} ({cause}). "
                    "Restore its files, or pass --tokenizer with another Hub id or folder."
                )
    return path


class Tokenizer:
    def __init__(self, path: Path) -> None:
        """`path` comes from converted()."""
        stored = msgspec.json.decode(path.read_bytes(), type=_Converted)
        self._backend = tokenizers.Tokenizer.from_str(stored.tokenizer)
        self._backend.encode_special_tokens = stored.split_special_tokens
        self._template = ChatTemplate(stored.chat_template, stored.special_tokens)
        self.eos_token_id = stored.eos_token_id

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(id for id, token in self._backend.get_added_tokens_decoder().items() if token.special)

    def undecodable_ids(self, vocab_size: int) -> list[int]:
        """Models often have more rows than their tokenizer has tokens."""
        return [id for id in range(vocab_size) if self._backend.id_to_token(id) is None]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids: list[int] = self._backend.encode(text, add_special_tokens=add_special_tokens).ids
        return ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=skip_special_tokens)
        return text

    def tokenize(self, fields: Fields) -> Request:
        given = [name for name in PROMPT_FIELDS if getattr(fields, name) is not None]
        if len(given) != 1:
            raise RequestError(
                f"Send exactly one of {', '.join(PROMPT_FIELDS)}; this request has {' and '.join(given) or 'none'}."
            )
        if fields.text_input is not None:
            prompt = self.encode(fields.text_input, add_special_tokens=True)
        elif fields.messages is not None:
            prompt = self.encode(self._template.render(fields.messages), add_special_tokens=False)
        else:
            prompt = list(fields.input_ids or ())
        if fields.truncate:
            prompt = prompt[-fields.truncate :]
        spellings = sorted(
            {text for word in fields.bad_words for text in (word, " " + word.lstrip() if word.strip() else word)}
        )
        banned = [ids for text in spellings if (ids := self.encode(text, add_special_tokens=False))]
        return Request(prompt, replace(fields, text_input=None, messages=None, input_ids=None), banned)

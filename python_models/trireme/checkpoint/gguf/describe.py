"""Writes what a GGUF file says of its model as the small files of a transformers checkpoint, in a cached folder.

The rest of Trireme reads that folder as it reads any checkpoint's. Only the weights stay in the GGUF file.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

from trireme import host
from trireme.checkpoint.config import read_json
from trireme.checkpoint.files import NAMED_TEMPLATES
from trireme.checkpoint.gguf.architectures import ARCHITECTURES, architecture_of, config_of
from trireme.checkpoint.gguf.header import Entry, Header, Metadata, parse_header
from trireme.checkpoint.gguf.rope import FACTOR_TENSORS
from trireme.checkpoint.gguf.settings import Contents
from trireme.checkpoint.gguf.tensors import GgufTensor, tensors_of, with_joined_expansions
from trireme.checkpoint.gguf.tokenizer import Vocabulary, unsupported_tokenizer
from trireme.checkpoint.headers import Stored
from trireme.config.errors import LoadError

_SUMMARY = "gguf.json"  # The tables of tensors, and what else transformers' files have no place for.
# generation_config.json's keys, by their keys after general.sampling.
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_TEMPLATES = {
    "tokenizer.chat_template": "chat_template.jinja",
    "tokenizer.chat_template.tool_use": NAMED_TEMPLATES["tool_use"],
}

Opener = Callable[[Path], IO[bytes]]


@dataclass(frozen=True)
class GgufModel:
    """A model in one GGUF file, or split over several."""

    paths: tuple[Path, ...]  # Those of a Hub repository may not be downloaded yet.
    folder: Path  # With its config.json, tokenizer and chat template.

    def headers(self) -> list[Stored]:
        """Its tensors, under transformers' names. Refuses a file that is too short to hold them."""
        summary = read_json(self.folder / _SUMMARY)
        config = read_json(self.folder / "config.json")
        architecture = ARCHITECTURES[summary["architecture"]]
        tensors: list[GgufTensor] = []
        for path, table in zip(self.paths, summary["tables"], strict=True):
            entries = [Entry(name, tuple(shape), dtype, offset) for name, shape, dtype, offset in table]
            needed = max((entry.offset + entry.nbytes for entry in entries), default=0)
            if path.exists() and (size := path.stat().st_size) < needed:
                raise LoadError(f"{path} is truncated ({size} bytes of {needed}). Download or copy it again.")
            tensors += [tensor for entry in entries for tensor in tensors_of(path, entry, architecture, config)]
        return with_joined_expansions(tensors)

    def require_tokenizer(self) -> None:
        if problem := read_json(self.folder / _SUMMARY)["tokenizer_problem"]:
            raise LoadError(
                f"Cannot rebuild the tokenizer in {self.paths[0]}: {problem}. "
                "Pass --tokenizer with the Hub id or folder of the model that it was converted from."
            )


def describe(paths: Sequence[Path], version: str, open_file: Opener) -> GgufModel:
    """Reads the files' headers, unless that was done before. `version` changes whenever the files do.

    The folder is named after the version, as a snapshot of the Hub is after its commit.
    """
    digest = hashlib.sha256(repr([_code_version(), *map(str, paths)]).encode()).hexdigest()[:32]
    folder = host.cache_folder("gguf") / digest / version
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.parent / "lock"):
        if not folder.exists():
            partial = folder.parent / "partial"
            shutil.rmtree(partial, ignore_errors=True)
            for name, text in _small_files(paths, open_file).items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                (partial / name).write_text(text, encoding="utf-8")
            partial.rename(folder)
    return GgufModel(tuple(paths), folder)


@cache
def _code_version() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def _small_files(paths: Sequence[Path], open_file: Opener) -> dict[str, str]:
    """Each one's text, by its name."""
    headers: list[Header] = []
    rope_factors: dict[str, list[float]] = {}
    for path in paths:
        with open_file(path) as file:
            headers.append(parse_header(file, str(path)))
            rope_factors |= _rope_factors(file, headers[-1], path)
        architecture = architecture_of(Metadata(headers[0].metadata, paths[0]))
    metadata = Metadata(headers[0].metadata, paths[0])  # Only the first of a split model's files has it.
    if (count := metadata.get("split.count", int, 1) or 1) != len(paths):
        raise metadata.error(
            f"it is one of {count} files. Keep them in one folder, under names that end like -00001-of-{count:05}.gguf."
        )

    tensors = {entry.name: entry for header in headers for entry in header.entries}
    vocabulary = Vocabulary(metadata)
    config = config_of(Contents(metadata, tensors, rope_factors), architecture) | vocabulary.token_ids()
    problem = unsupported_tokenizer(metadata)
    tables = [[astuple(entry) for entry in header.entries if entry.name not in rope_factors] for header in headers]
    summary = {
        "architecture": metadata.get("general.architecture", str),
        "tables": tables,
        "tokenizer_problem": problem,
    }
    files = {"config.json": json.dumps(config, indent=2), _SUMMARY: json.dumps(summary)}
    if sampling := _sampling_defaults(metadata):
        files["generation_config.json"] = json.dumps(sampling, indent=2)
    return files if problem else files | _tokenizer_files(metadata, vocabulary)


def _rope_factors(file: IO[bytes], header: Header, path: Path) -> dict[str, list[float]]:
    factors = {}
    for entry in header.entries:
        if entry.name in FACTOR_TENSORS and entry.dtype == "F32":
            file.seek(entry.offset)
            if len(data := file.read(entry.nbytes)) < entry.nbytes:
                raise LoadError(f"{path} is truncated: it ends before {entry.name}. Download or copy it again.")
            factors[entry.name] = np.frombuffer(data, "<f4").tolist()
    return factors


def _sampling_defaults(metadata: Metadata) -> dict[str, Any]:
    values = {name: metadata.get(f"general.sampling.{key}", float, None) for key, name in _SAMPLING.items()}
    return {name: round(value, 6) for name, value in values.items() if value is not None}  # They are float32.


def _tokenizer_files(metadata: Metadata, vocabulary: Vocabulary) -> dict[str, str]:
    try:
        tokenizer = vocabulary.tokenizer().to_str()
    except LoadError:
        raise
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise metadata.error(f"its tokenizer is damaged ({error}). Download or convert the file again.") from None
    settings = {"tokenizer_class": "TokenizersBackend", **vocabulary.special_tokens()}
    templates = {name: metadata.values[key] for key, name in _TEMPLATES.items() if metadata.get(key, str, "")}
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": json.dumps(settings, indent=2), **templates}

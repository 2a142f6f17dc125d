"""Finds a checkpoint's folder, downloading from the Hub only what is needed."""

import logging
import re
from pathlib import Path

from trireme.checkpoint.config import read_json
from trireme.errors import LoadError

log = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
_SMALL_FILES = ["config.json", "generation_config.json", WEIGHTS_INDEX, *TOKENIZER_FILES]


def is_local(source: str) -> bool:
    """Whether this names a folder rather than a Hub repository."""
    return Path(source).expanduser().exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source)


def locate(source: str, revision: str | None = None, *, weights: bool = False, refresh: bool = False) -> Path:
    """The folder with the configs and tokenizer, and the weights if asked for.

    Without `refresh`, a complete copy in the Hub's cache is used with no network call.
    """
    if is_local(source):
        folder = Path(source).expanduser().absolute()
        if not folder.is_dir():
            problem = "is a file" if folder.exists() else "does not exist"
            raise LoadError(
                f"{folder} {problem}. Give a checkpoint's folder or a Hub id; in a container, "
                "check that the volume is mounted."
            )
        return folder
    if not refresh and (cached := _cached(source, revision)):
        return cached
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with disable_progress_bars():
        folder = _download(source, revision, _SMALL_FILES)
    missing = [file.name for file in weight_files(folder) if not file.exists()]
    if weights and missing:
        log.info("Downloading the weights of %s", source)
        _download(source, folder.name, missing)  # A snapshot's folder is named after its commit.
    return folder


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights. They need not exist."""
    if not (folder / WEIGHTS_INDEX).exists():
        return [folder / WEIGHTS]
    names = read_json(folder / WEIGHTS_INDEX).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise LoadError(f"{folder / WEIGHTS_INDEX} has no weight_map. Save or download the checkpoint again.")
    return [folder / name for name in sorted(set(map(str, names.values())))]


def tokenizer_files(folder: Path) -> list[Path]:
    if not _has_vocabulary(folder):
        raise LoadError(
            f"{folder} has no tokenizer (none of {', '.join(_VOCABULARIES)}). "
            "Pass --tokenizer with the Hub id or folder of the model that it was trained from."
        )
    return [folder / name for name in TOKENIZER_FILES if (folder / name).exists()]


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in _VOCABULARIES)


def _cached(repo: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repo, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    # The weights come last, so with them there, no other process is still fetching the small files.
    folder = Path(config).parent
    return folder if _has_vocabulary(folder) and all(map(Path.exists, weight_files(folder))) else None


def _download(repo: str, revision: str | None, names: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=names))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise LoadError(
            f"{repo} is not a folder here, and cannot be fetched from the Hugging Face Hub ({cause}). "
            "Check the id, the revision and the network; for a private or gated model, set HF_TOKEN."
        ) from None

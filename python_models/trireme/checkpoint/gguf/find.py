"""Finds the GGUF model that a path or a Hub id means. One on the Hub is described without being downloaded."""

import os
from pathlib import Path
from typing import IO

from trireme.checkpoint import files, hub
from trireme.checkpoint.gguf.choose import choose, matching, models_among, parts_of
from trireme.checkpoint.gguf.describe import GgufModel, describe
from trireme.checkpoint.gguf.header import MAGIC
from trireme.config.errors import LoadError

_OTHER_CHECKPOINTS = (*files.WEIGHT_FORMS, files.ADAPTER_CONFIG, files.QUANTIZATION_FILES[0])


def is_gguf(names: list[str], selector: str | None) -> bool:
    """Whether a folder or repository with these files is to be read as GGUF. Any other weights are preferred."""
    return selector is not None or (bool(models_among(names)) and not any(name in names for name in _OTHER_CHECKPOINTS))


def is_gguf_file(path: Path) -> bool:
    """By its name, or else by its first bytes: a store such as Ollama's names each file after its hash."""
    if path.suffix == ".gguf":
        return os.path.lexists(path) and not os.path.isdir(path)
    if not os.path.isfile(path):
        return False
    with _open(files.require(path)) as file:
        return file.read(len(MAGIC)) == MAGIC


def names_in(folder: Path) -> list[str]:
    """Its files, and the GGUF files one folder down, where publishers put a split model."""
    return [*os.listdir(folder), *(str(path.relative_to(folder)) for path in folder.glob("*/*.gguf"))]


def from_file(path: Path) -> GgufModel:
    """`path` may be any of a split model's files."""
    paths = [files.require(path.with_name(name)) for name in parts_of(path.name)]
    # A file's change time moves with every write, and unlike its modification time it cannot be set.
    stamp = max(each.stat().st_ctime_ns for each in paths)
    return describe(paths, f"{stamp}-{sum(each.stat().st_size for each in paths)}", _open)


def from_folder(folder: Path, selector: str | None) -> GgufModel:
    return from_file(folder / choose(models_among(names_in(folder)), selector, str(folder))[0])


def from_snapshot(snapshot: Path, selector: str | None) -> GgufModel | None:
    """The model in a snapshot of the Hub's cache, if all of it was downloaded."""
    names = names_in(snapshot)
    found = matching(models_among(names), selector) if is_gguf(names, selector) else []
    if len(found) != 1 or not all((snapshot / name).exists() for name in parts_of(found[0])):
        return None
    return describe([snapshot / name for name in parts_of(found[0])], snapshot.name, _open)


def from_hub(repo: str, revision: str | None, listing: hub.Listing, selector: str | None) -> GgufModel:
    names = choose(models_among(listing.files), selector, repo)
    if absent := [name for name in names if name not in listing.files]:
        raise LoadError(f"{repo} lacks {absent[0]}, one of the model's files. Choose another type.")
    snapshot = hub.snapshot_folder(repo, listing.commit)

    def open_file(path: Path) -> IO[bytes]:
        if not path.exists():
            if remote := hub.open_remote(repo, listing.commit, str(path.relative_to(snapshot))):
                return remote
            download(repo, revision, [path])  # A mirror may not serve parts of a file.
        return _open(path)

    return describe([snapshot / name for name in names], listing.commit, open_file)


def download(repo: str, revision: str | None, paths: list[Path]) -> None:
    """`paths` are where the files belong in the Hub's cache."""
    snapshots = hub.snapshot_folder(repo, "")
    names = [str(Path(*path.relative_to(snapshots).parts[1:])) for path in paths]
    # By the revision and not the commit, so that the cache records the one as the other for later starts.
    if hub.download(repo, revision, names, quiet=False) != paths:
        raise LoadError(f"{repo} got a new commit during the download. Start again.")


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")

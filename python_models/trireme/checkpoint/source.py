"""Finds a checkpoint in a folder or on the Hugging Face Hub, and downloads only the files that are needed."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from trireme.checkpoint import files, hub
from trireme.checkpoint.gguf import find as find_gguf
from trireme.checkpoint.gguf.describe import GgufModel
from trireme.checkpoint.headers import Stored, read_header
from trireme.config.errors import LoadError

log = logging.getLogger(__name__)

_CONFIGS = ("config.json", files.ADAPTER_CONFIG)
_SMALL_FILES = [*_CONFIGS, "generation_config.json", *files.QUANTIZATION_FILES, *files.TOKENIZER_FILES]
_SMALL_FILES += [name for name in files.IMAGE_PROCESSOR_FILES if name not in _SMALL_FILES]
_LOADED_SUFFIXES = (".safetensors", ".bin", ".index.json", ".py")


@dataclass(frozen=True)
class Source:
    """A checkpoint's or an adapter's files. Those of a Hub repository may not all be downloaded yet."""

    folder: Path
    repo: str | None = None  # Its Hub id. The folder is then a snapshot in the cache, named after its commit.
    forms: tuple[str, ...] = files.WEIGHT_FORMS  # The files that its weights may be found by.
    revision: str | None = None  # The branch, tag or commit that was asked for.
    gguf: GgufModel | None = None  # If it is one. The folder then has what was made from its header.

    @classmethod
    def find(cls, name: str, revision: str | None = None, *, refresh: bool = False, code: bool = False) -> Self:
        """Fetches the configs and the tokenizer, and with `code` the repository's Python files.

        A complete cached copy needs no network call. `refresh` asks the Hub for a newer commit all the same, unless
        the cache is read-only, and takes the cached copy if the Hub fails or is silent for a few seconds.
        A folder or Hub id may end with :TYPE, which chooses among its GGUF files.
        """
        if hub_id := files.hub_id_meant_by(name):
            raise LoadError(f"{name} is neither a path here nor a Hub id. For the model on the Hub, give {hub_id}.")
        name, selector = files.split_selector(name)
        if files.is_local(name):
            return cls._local(name, selector, revision)
        from huggingface_hub import constants

        # TGI's newer images keep their cache one folder further down in the volume.
        own = Path(constants.HF_HUB_CACHE)
        caches = [own / "hub"] if (refresh or code) and hub.writable(own) else [own, own / "hub"]
        if complete := cls._complete(name, revision, selector, hub.cached_snapshots(name, revision, caches)):
            return complete

        hub.require_writable_cache(name)
        cached = cls._best_cached(name, revision, selector, own)
        try:
            listing = hub.list_files(name, revision, briefly=cached is not None)
            if cached and cached.snapshot.name != listing.commit and cached._is_complete():
                hub.point(name, hub.previous(revision), cached.snapshot)
            return cls._from_hub(name, revision, selector, listing, code)
        except hub.HubError as error:
            if cached is None:
                raise
            if not constants.HF_HUB_OFFLINE:
                commit = cached.snapshot.name[:7]
                log.warning("Using the cached commit %s of %s, as asking the Hub failed: %s", commit, name, error.cause)
            if cached.snapshot not in hub.cached_snapshots(name, revision, [own]):
                hub.point(name, revision, cached.snapshot)  # So that the server's other processes take the same one.
            return cached

    @classmethod
    def _complete(cls, repo: str, revision: str | None, selector: str | None, snapshots: Iterable[Path]) -> Self | None:
        """The first of these snapshots from which the model or the adapter can be loaded without the Hub."""
        for folder in snapshots:
            if gguf := find_gguf.from_snapshot(folder, selector):
                return cls(gguf.folder, repo, revision=revision, gguf=gguf)
            if _is_usable(folder, selector) and (source := cls(folder, repo, revision=revision))._is_complete():
                return source
        return None

    @classmethod
    def _best_cached(cls, repo: str, revision: str | None, selector: str | None, cache: Path) -> Self | None:
        """What stands in for a Hub that is out of reach: a complete snapshot, or else one with only small files."""
        current = list(hub.cached_snapshots(repo, revision, [cache]))
        previous = hub.cached_snapshots(repo, hub.previous(revision), [cache])
        usable = (cls(folder, repo, revision=revision) for folder in current if _is_usable(folder, selector))
        return cls._complete(repo, revision, selector, [*current, *previous]) or next(usable, None)

    @classmethod
    def _from_hub(cls, name: str, revision: str | None, selector: str | None, listing: hub.Listing, code: bool) -> Self:
        listed = listing.files
        if find_gguf.is_gguf(listed, selector):
            gguf = find_gguf.from_hub(name, revision, listing, selector)
            return cls(gguf.folder, name, revision=revision, gguf=gguf)
        wanted = files.without_spare_tekken([file for file in _SMALL_FILES if file in listed])
        if not wanted:
            raise LoadError(f"{name} has no config.json and no tokenizer. Give a model in transformers' format.")
        wanted += [file for file in listed if code and file.endswith(".py")]
        folder = hub.snapshot_folder(name, listing.commit)
        # A request for a file that is cached could only fail, or hang.
        is_current = folder in hub.cached_snapshots(name, revision, [folder.parents[2]])
        if not is_current or not all((folder / file).exists() for file in wanted):
            # The first file settles the commit, so that a push meanwhile cannot mix two versions.
            folder = hub.download(name, revision, wanted[:1], quiet=True)[0].parent
            hub.download(name, folder.name, wanted, quiet=True)
        return cls(folder, name, revision=revision)

    @classmethod
    def _local(cls, name: str, selector: str | None, revision: str | None) -> Self:
        path = Path(name).expanduser().absolute()
        if selector is None and find_gguf.is_gguf_file(path):
            gguf = find_gguf.from_file(path)
        elif find_gguf.is_gguf(find_gguf.names_in(folder := files.local_folder(name, revision)), selector):
            gguf = find_gguf.from_folder(folder, selector)
        else:
            return cls(folder)
        return cls(gguf.folder, gguf=gguf)

    @property
    def name(self) -> str:
        if self.gguf:
            return f"{self.repo}:{self.gguf.paths[0].name}" if self.repo else str(self.gguf.paths[0])
        return self.repo or str(self.folder)

    @property
    def snapshot(self) -> Path:
        """For a Hub repository: its commit's folder in the Hub's cache."""
        if not self.gguf:
            return self.folder
        return next(folder for folder in self.gguf.paths[0].parents if folder.parent.name == "snapshots")

    def changed_at(self) -> int:
        """When it was last saved, or its revision moved to another commit, in nanoseconds."""
        if self.repo:
            return hub.moved_at(self.repo, self.revision, self.snapshot)
        paths = self.gguf.paths if self.gguf else self.folder.iterdir()
        return max((path.stat().st_ctime_ns for path in paths if _is_loaded(path) or self.gguf), default=0)

    def has_full_weights(self) -> bool:
        """Whether it is a whole model, whether or not it has an adapter too."""
        if not files.present(self.folder / "config.json"):
            return False
        from huggingface_hub import constants

        if files.weight_form(self.folder) or not self.repo or constants.HF_HUB_OFFLINE:
            return bool(files.weight_form(self.folder))
        is_cached_adapter = files.has_weights(self.folder, files.ADAPTER_FORMS)
        try:
            listing = hub.list_files(self.repo, self.revision, briefly=is_cached_adapter)
        except hub.HubError:
            if is_cached_adapter:  # So it was served as an adapter before.
                return False
            raise
        return bool(files.choose_form(listing.files, self.forms))

    def as_adapter(self) -> Self:
        """The LoRA adapter in it. Its tensors are downloaded now: they are small, and may resize the vocabulary."""
        if not files.present(self.folder / files.ADAPTER_CONFIG):
            raise LoadError(f"{self.name} has no {files.ADAPTER_CONFIG}. Give a folder or Hub id that PEFT saved.")
        adapter = replace(self, forms=files.ADAPTER_FORMS)
        adapter.download_weights()
        return adapter

    def headers(self) -> list[Stored] | None:
        """Every tensor's name, shape and dtype; None if the Hub does not give them without a download."""
        if self.gguf:
            return self.gguf.headers()
        if self.repo and not files.has_weights(self.folder, self.forms):
            return self._remote_headers(self.repo)
        if (form := files.weight_form(self.folder, self.forms)) is None:
            raise self._no_weights()
        weight_map = files.weight_map(self.folder, form)
        return self._indexed(form, weight_map, lambda name: read_header(files.require(self.folder / name)))

    def download_weights(self) -> None:
        """Downloads them in one form only, however many the repository offers."""
        if self.gguf:
            if self.repo and (absent := [path for path in self.gguf.paths if not path.exists()]):
                log.info("Downloading the weights of %s", self.name)
                find_gguf.download(self.repo, self.revision, absent)
        elif self.repo and not files.has_weights(self.folder, self.forms):
            names = list(files.weight_map(self.folder, self._remote_form(self.repo)))
            log.info("Downloading the weights of %s", self.repo)
            hub.download(self.repo, self.folder.name, names, quiet=False)

    def _is_complete(self) -> bool:
        """For a cached copy. Weights come last, so if they are there, no process is still fetching small files."""
        if self.gguf:
            return all(path.exists() for path in self.gguf.paths)
        is_model = files.has_tokenizer(self.folder) and files.has_weights(self.folder)
        return is_model or files.has_weights(self.folder, files.ADAPTER_FORMS)

    def _no_weights(self) -> LoadError:
        return LoadError(
            f"{self.name} has no weights (none of {', '.join(self.forms)}). "
            "Copy or download the whole checkpoint, or save the model with save_pretrained()."
        )

    def _remote_form(self, repo: str) -> str:
        form = files.choose_form(hub.list_files(repo, self.revision).files, self.forms)
        if form is None:
            raise self._no_weights()
        if form.endswith(".json"):
            hub.download(repo, self.folder.name, [form], quiet=True)
        return form

    def _remote_headers(self, repo: str) -> list[Stored] | None:
        form = self._remote_form(repo)
        if "safetensors" not in form:
            return None
        weight_map = files.weight_map(self.folder, form)
        by_file = hub.read_headers(repo, self.folder, list(weight_map))
        return None if by_file is None else self._indexed(form, weight_map, by_file.__getitem__)

    def _indexed(
        self, form: str, weight_map: Mapping[str, list[str] | None], header_of: Callable[[str], list[Stored]]
    ) -> list[Stored]:
        """The tensors that the index takes from each file, or all those of the only file."""
        tensors = []
        for name, wanted in weight_map.items():
            found = {tensor.name: tensor for tensor in header_of(name)}
            if absent := [tensor for tensor in wanted or () if tensor not in found]:
                raise LoadError(
                    f"{self.folder / form} puts {absent[0]} in {name}, which has no such tensor. "
                    "The index and the weights are from different saves: copy the checkpoint again."
                )
            tensors += [found[tensor] for tensor in wanted or found]
        return tensors


def _is_loaded(path: Path) -> bool:
    """Whether it may be one of a checkpoint's own files, unlike a log or a README beside them."""
    return (path.name in _SMALL_FILES or path.name.endswith(_LOADED_SUFFIXES)) and path.is_file()


def _is_usable(snapshot: Path, selector: str | None) -> bool:
    """Whether a cached snapshot has at least a config or a vocabulary, and no GGUF file is asked for."""
    return selector is None and any((snapshot / name).exists() for name in (*_CONFIGS, *files.VOCABULARIES))

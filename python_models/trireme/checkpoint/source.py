"""Finds a checkpoint in a folder or on the Hugging Face Hub, and downloads only the files that are needed."""

import logging
from collections.abc import Callable, Mapping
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
        the cache is read-only. A folder or Hub id may end with :TYPE, which chooses among its GGUF files.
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
        for folder in hub.cached_snapshots(name, revision, caches):
            if gguf := find_gguf.from_snapshot(folder, selector):
                return cls(gguf.folder, name, revision=revision, gguf=gguf)
            # Weights are downloaded last, so if they are there, no other process is still fetching small files.
            full = files.has_tokenizer(folder) and files.has_weights(folder)
            if _is_usable(folder, selector) and (full or files.has_weights(folder, files.ADAPTER_FORMS)):
                return cls(folder, name, revision=revision)

        hub.require_writable_cache(name)
        try:
            listing = hub.list_files(name, revision)
        except LoadError:
            for folder in hub.cached_snapshots(name, revision, [own]):  # The Hub may be out of reach.
                if gguf := find_gguf.from_snapshot(folder, selector):
                    return cls(gguf.folder, name, revision=revision, gguf=gguf)
                if _is_usable(folder, selector):
                    return cls(folder, name, revision=revision)
            raise
        listed = listing.files
        if find_gguf.is_gguf(listed, selector):
            gguf = find_gguf.from_hub(name, revision, listing, selector)
            return cls(gguf.folder, name, revision=revision, gguf=gguf)
        wanted = files.without_spare_tekken([file for file in _SMALL_FILES if file in listed])
        if not wanted:
            raise LoadError(f"{name} has no config.json and no tokenizer. Give a model in transformers' format.")
        # The first file settles the commit, so that a push meanwhile cannot mix two versions.
        folder = hub.download(name, revision, wanted[:1], quiet=True)[0].parent
        code_files = [file for file in listed if code and file.endswith(".py")]
        hub.download(name, folder.name, wanted + code_files, quiet=True)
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

    def has_full_weights(self) -> bool:
        """Whether it is a whole model, whether or not it has an adapter too."""
        if not files.present(self.folder / "config.json"):
            return False
        from huggingface_hub import constants

        if files.weight_form(self.folder) or not self.repo or constants.HF_HUB_OFFLINE:
            return bool(files.weight_form(self.folder))
        return bool(files.choose_form(hub.list_files(self.repo, self.revision).files, self.forms))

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


def _is_usable(snapshot: Path, selector: str | None) -> bool:
    """Whether a cached snapshot has at least a config or a vocabulary, and no GGUF file is asked for."""
    return selector is None and any((snapshot / name).exists() for name in (*_CONFIGS, *files.VOCABULARIES))

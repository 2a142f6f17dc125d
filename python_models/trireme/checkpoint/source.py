"""Finds a checkpoint in a folder or on the Hugging Face Hub, and downloads only the files that are needed."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Self

from trireme.checkpoint import files
from trireme.checkpoint.headers import Stored, read_header
from trireme.config.errors import LoadError

log = logging.getLogger(__name__)

_PARALLEL_DOWNLOADS = 8
_CONFIGS = ("config.json", files.ADAPTER_CONFIG)
_SMALL_FILES = [*_CONFIGS, "generation_config.json", *files.QUANTIZATION_FILES, *files.TOKENIZER_FILES]


@dataclass(frozen=True)
class Source:
    """A checkpoint's or an adapter's files. Those of a Hub repository may not all be downloaded yet."""

    folder: Path
    repo: str | None = None  # Its Hub id. The folder is then a snapshot in the cache, named after its commit.
    forms: tuple[str, ...] = files.WEIGHT_FORMS  # The files that its weights may be found by.
    revision: str | None = None  # The branch, tag or commit that was asked for.

    @classmethod
    def find(cls, name: str, revision: str | None = None, *, refresh: bool = False, code: bool = False) -> Self:
        """Fetches the configs and the tokenizer, and with `code` the repository's Python files.

        A complete cached copy needs no network call. `refresh` asks the Hub for a newer commit all the same, unless
        the cache is read-only.
        """
        if files.is_local(name):
            return cls(files.local_folder(name, revision))
        from huggingface_hub import constants

        # TGI's newer images keep their cache one folder further down in the volume.
        own = Path(constants.HF_HUB_CACHE)
        caches = [own / "hub"] if (refresh or code) and _writable(own) else [own, own / "hub"]
        for folder in _cached_snapshots(name, revision, caches):
            # Weights are downloaded last, so if they are there, no other process is still fetching small files.
            full = files.has_tokenizer(folder) and files.has_weights(folder)
            if full or files.has_weights(folder, files.ADAPTER_FORMS):
                return cls(folder, name, revision=revision)

        _require_writable_cache(name)
        try:
            listed = _list_files(name, revision)
        except LoadError:
            if cached := next(_cached_snapshots(name, revision, [own]), None):  # The Hub may be out of reach.
                return cls(cached, name, revision=revision)
            raise
        wanted = [file for file in _SMALL_FILES if file in listed]
        if not wanted:
            raise LoadError(f"{name} has no config.json and no tokenizer. Give a model in transformers' format.")
        # The first file settles the commit, so that a push meanwhile cannot mix two versions.
        folder = _download(name, revision, wanted[:1], quiet=True)[0].parent
        code_files = [file for file in listed if code and file.endswith(".py")]
        _download(name, folder.name, wanted + code_files, quiet=True)
        return cls(folder, name, revision=revision)

    @property
    def name(self) -> str:
        return self.repo or str(self.folder)

    def has_full_weights(self) -> bool:
        """Whether it is a whole model, whether or not it has an adapter too."""
        if not files.present(self.folder / "config.json"):
            return False
        from huggingface_hub import constants

        if files.weight_form(self.folder) or not self.repo or constants.HF_HUB_OFFLINE:
            return bool(files.weight_form(self.folder))
        return bool(files.choose_form(_list_files(self.repo, self.revision), self.forms))

    def as_adapter(self) -> Self:
        """The LoRA adapter in it. Its tensors are downloaded now: they are small, and may resize the vocabulary."""
        if not files.present(self.folder / files.ADAPTER_CONFIG):
            raise LoadError(f"{self.name} has no {files.ADAPTER_CONFIG}. Give a folder or Hub id that PEFT saved.")
        adapter = replace(self, forms=files.ADAPTER_FORMS)
        adapter.download_weights()
        return adapter

    def headers(self) -> list[Stored] | None:
        """Every tensor's name, shape and dtype; None if the Hub does not give them without a download."""
        if self.repo and not files.has_weights(self.folder, self.forms):
            return self._remote_headers(self.repo)
        if (form := files.weight_form(self.folder, self.forms)) is None:
            raise self._no_weights()
        tensors = []
        for name, wanted in files.weight_map(self.folder, form).items():
            found = {tensor.name: tensor for tensor in read_header(files.require(self.folder / name))}
            if absent := [tensor for tensor in wanted or () if tensor not in found]:
                raise LoadError(
                    f"{self.folder / form} puts {absent[0]} in {name}, which has no such tensor. "
                    "The index and the weights are from different saves: copy the checkpoint again."
                )
            tensors += [found[tensor] for tensor in wanted or found]
        return tensors

    def download_weights(self) -> None:
        """Downloads them in one form only, however many the repository offers."""
        if self.repo and not files.has_weights(self.folder, self.forms):
            names = list(files.weight_map(self.folder, self._remote_form(self.repo)))
            log.info("Downloading the weights of %s", self.repo)
            _download(self.repo, self.folder.name, names, quiet=False)

    def _no_weights(self) -> LoadError:
        return LoadError(
            f"{self.name} has no weights (none of {', '.join(self.forms)}). "
            "Copy or download the whole checkpoint, or save the model with save_pretrained()."
        )

    def _remote_form(self, repo: str) -> str:
        form = files.choose_form(_list_files(repo, self.revision), self.forms)
        if form is None:
            raise self._no_weights()
        if form.endswith(".json"):
            _download(repo, self.folder.name, [form], quiet=True)
        return form

    def _remote_headers(self, repo: str) -> list[Stored] | None:
        from huggingface_hub import parse_safetensors_file_metadata
        from huggingface_hub.errors import SafetensorsParsingError

        form = self._remote_form(repo)
        if "safetensors" not in form:
            return None
        tensors = []
        for name, wanted in files.weight_map(self.folder, form).items():
            try:
                found = parse_safetensors_file_metadata(repo, name, revision=self.folder.name).tensors
            except (OSError, SafetensorsParsingError):  # A mirror may not serve parts of a file.
                return None
            tensors += [
                Stored(self.folder / name, key, tuple(info.shape), info.dtype)
                for key, info in found.items()
                if wanted is None or key in wanted
            ]
        return tensors


def _writable(folder: Path) -> bool:
    """Whether it can be written to, or created if it does not exist."""
    return os.access(next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path)), os.W_OK)


def _cached_snapshots(repo: str, revision: str | None, caches: list[Path]) -> Iterator[Path]:
    """Those that have at least a config or a vocabulary. One may come more than once."""
    from huggingface_hub import try_to_load_from_cache

    for cache, file in product(caches, (*_CONFIGS, *files.VOCABULARIES)):
        if os.path.isdir(cache) and isinstance(path := try_to_load_from_cache(repo, file, cache, revision), str):
            yield Path(path).parent


def _require_writable_cache(repo: str) -> None:
    from huggingface_hub import constants

    if not constants.HF_HUB_OFFLINE and not _writable(cache := Path(constants.HF_HUB_CACHE)):
        raise LoadError(
            f"{repo} must be downloaded, and user {os.getuid()} cannot write to {cache}. Make that writable (in "
            "Docker: mount the volume without :ro, and pass --user $(id -u) -e HOME=/tmp), or set HF_HUB_CACHE."
        )


def _list_files(repo: str, revision: str | None) -> list[str]:
    from huggingface_hub import model_info

    with _explained_hub_errors(repo):
        # Not list_repo_files, which goes on retrying for half a minute if the Hub is down.
        return [file.rfilename for file in model_info(repo, revision=revision or "main").siblings or ()]


def _download(repo: str, revision: str | None, names: list[str], quiet: bool) -> list[Path]:
    """File by file, as transformers does. snapshot_download lists a commit, and some mirrors list only branches."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    _require_writable_cache(repo)
    progress_bars = disable_progress_bars() if quiet else nullcontext()
    with _explained_hub_errors(repo), progress_bars, ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        return list(pool.map(lambda name: Path(hf_hub_download(repo, name, revision=revision)), names))


@contextmanager
def _explained_hub_errors(repo: str) -> Iterator[None]:
    """Turns the Hub client's exceptions into LoadErrors that give the fix."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise LoadError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, "
            "and set HF_TOKEN to a token of that account."
        ) from None
    except errors.RepositoryNotFoundError:
        raise LoadError(
            f"{repo} is neither a folder here nor a model on the Hugging Face Hub. Check the spelling; "
            "for a private model, set HF_TOKEN; in a container, check that the volume is mounted."
        ) from None
    except errors.RevisionNotFoundError:
        raise LoadError(f"{repo} has no such branch, tag or commit. Check --revision.") from None
    except Exception as error:  # The Hub's client lets its HTTP library's own errors through.
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        raise LoadError(
            f"{repo} is not a folder here, and cannot be fetched from the Hugging Face Hub ({cause}). "
            "Check the id, the revision and the network; for a private or gated model, set HF_TOKEN."
        ) from None

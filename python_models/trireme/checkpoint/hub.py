"""Lists, downloads and reads a repository's files on the Hugging Face Hub, with errors that give the fix."""

import io
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any

from trireme.checkpoint.headers import Stored
from trireme.config.errors import LoadError

_PARALLEL_DOWNLOADS = 8
_REMOTE_BUFFER = 4 << 20  # A GGUF file's header has the vocabulary, and takes one to four of these.
_LISTING_SECONDS = 60
_BRIEF_LISTING_SECONDS = 4  # If the cache can stand in for the answer.
_SILENT_SECONDS = 60  # For so long after a brief wait in vain, a model's other repositories do not wait again.
_silent_until = 0.0


class HubError(LoadError):
    """The Hub refused, failed or did not answer."""

    cause = ""  # In a few words, without the fix.


@dataclass(frozen=True)
class Listing:
    commit: str
    files: list[str]


def writable(folder: Path) -> bool:
    """Whether it can be written to, or created if it does not exist."""
    return os.access(next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path)), os.W_OK)


def snapshot_folder(repo: str, commit: str) -> Path:
    """Where the files of this commit are downloaded to."""
    from huggingface_hub import constants

    return _repo_folder(Path(constants.HF_HUB_CACHE), repo) / "snapshots" / commit


def cached_snapshots(repo: str, revision: str | None, caches: list[Path]) -> Iterator[Path]:
    """The revision's snapshot in each of these caches that has one, whatever files are in it."""
    for cache in caches:
        ref = _ref(cache, repo, revision)
        commit = ref.read_text().strip() if os.path.isfile(ref) else revision or "main"
        if os.path.isdir(snapshot := _repo_folder(cache, repo) / "snapshots" / commit):
            yield snapshot


def previous(revision: str | None) -> str:
    """The name in the cache for a revision's last complete snapshot. No branch can have it.

    The Hub's client moves a revision to a new commit with the first small file, long before the weights are there.
    """
    return f"{revision or 'main'}~previous"


def point(repo: str, revision: str | None, snapshot: Path) -> None:
    """Makes the revision mean this snapshot, if its cache can be written to."""
    ref = _ref(snapshot.parents[2], repo, revision)
    partial = ref.with_name(f"{ref.name}.{os.getpid()}")
    with suppress(OSError):
        partial.write_text(snapshot.name)
        partial.replace(ref)


def moved_at(repo: str, revision: str | None, snapshot: Path) -> int:
    """When the revision came to mean this snapshot, in nanoseconds. 0 for a commit, which never moves."""
    ref = _ref(snapshot.parents[2], repo, revision)
    return ref.stat().st_ctime_ns if ref.is_file() else 0


def _ref(cache: Path, repo: str, revision: str | None) -> Path:
    return _repo_folder(cache, repo) / "refs" / (revision or "main")


def _repo_folder(cache: Path, repo: str) -> Path:
    from huggingface_hub.file_download import repo_folder_name

    return cache / repo_folder_name(repo_id=repo, repo_type="model")


def require_writable_cache(repo: str) -> None:
    from huggingface_hub import constants

    if not constants.HF_HUB_OFFLINE and not writable(cache := Path(constants.HF_HUB_CACHE)):
        raise LoadError(
            f"{repo} must be downloaded, and user {os.getuid()} cannot write to {cache}. Make that writable (in "
            "Docker: mount the volume without :ro, and pass --user $(id -u) -e HOME=/tmp), or set HF_HUB_CACHE."
        )


def list_files(repo: str, revision: str | None, briefly: bool = False) -> Listing:
    """With `briefly` it gives up within seconds, for a caller that has the cache to fall back on."""
    from huggingface_hub import get_session, model_info

    global _silent_until
    seconds = _BRIEF_LISTING_SECONDS if briefly else _LISTING_SECONDS
    answer: Future[Any] = Future()

    def ask() -> None:
        try:  # Not list_repo_files, which goes on retrying for half a minute if the Hub is down.
            answer.set_result(model_info(repo, revision=revision or "main", timeout=_LISTING_SECONDS, token=_token()))
        except Exception as error:
            answer.set_exception(error)

    with _explained_hub_errors(repo):
        if briefly and time.monotonic() < _silent_until:
            raise TimeoutError(f"it did not answer within {seconds} s")
        get_session()  # Making it is no part of the wait.
        # A timeout of the request covers neither the look-up of a name nor an answer that trickles.
        asking = threading.Thread(target=ask, daemon=True)
        asking.start()
        asking.join(seconds)
        if not answer.done():
            _silent_until = time.monotonic() + _SILENT_SECONDS
            raise TimeoutError(f"it did not answer within {seconds} s")
        info = answer.result()
    return Listing(info.sha or "", [file.rfilename for file in info.siblings or ()])


def download(repo: str, revision: str | None, names: list[str], quiet: bool) -> list[Path]:
    """File by file, as transformers does. snapshot_download lists a commit, and some mirrors list only branches."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    require_writable_cache(repo)
    progress_bars = disable_progress_bars() if quiet else nullcontext()
    with _explained_hub_errors(repo), progress_bars, ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        return list(pool.map(lambda name: Path(hf_hub_download(repo, name, revision=revision, token=_token())), names))


def read_headers(repo: str, snapshot: Path, names: list[str]) -> dict[str, list[Stored]] | None:
    """The tensors of each of these safetensors files. None if the Hub does not serve parts of them.

    A large model has hundreds of files, so several are asked for at once.
    """
    from huggingface_hub import parse_safetensors_file_metadata
    from huggingface_hub.errors import SafetensorsParsingError

    def read(name: str) -> list[Stored]:
        tensors = parse_safetensors_file_metadata(repo, name, revision=snapshot.name, token=_token()).tensors
        return [Stored(snapshot / name, key, tuple(info.shape), info.dtype) for key, info in tensors.items()]

    try:
        first = read(names[0])  # Alone, as a mirror may answer with the whole file.
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            return dict(zip(names, [first, *pool.map(read, names[1:])], strict=True))
    except (OSError, SafetensorsParsingError):
        return None


def open_remote(repo: str, commit: str, name: str) -> IO[bytes] | None:
    """A file that is fetched only as far as it is read. None if the Hub does not serve parts of it."""
    file = _RemoteFile(repo, commit, name)
    return None if file.fetch(0, 1) is None else io.BufferedReader(file, _REMOTE_BUFFER)


class _RemoteFile(io.RawIOBase):
    """Reads by range requests. The Hub client's file system does too, but lists a commit, which some mirrors cannot."""

    def __init__(self, repo: str, commit: str, name: str) -> None:
        from huggingface_hub import hf_hub_url

        self._repo = repo
        self._url = hf_hub_url(repo, name, revision=commit)
        self._position = 0

    def fetch(self, start: int, size: int) -> bytes | None:
        """None if the answer would be the whole file."""
        from huggingface_hub import constants, get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        headers = build_hf_headers(token=_token()) | {"Range": f"bytes={start}-{start + size - 1}"}
        request = get_session().stream("GET", self._url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        with _explained_hub_errors(self._repo), request as response:
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b""
            hf_raise_for_status(response)
            return response.read() if response.status_code == HTTPStatus.PARTIAL_CONTENT else None

    def readinto(self, buffer: Any) -> int:
        data = self.fetch(self._position, len(buffer)) or b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position}[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def _token() -> str | None:
    """TGI's HF_API_TOKEN, unless one of the Hub client's own variables is set. With None the client looks itself."""
    if os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN"):
        return None
    return os.environ.get("HF_API_TOKEN", "").strip() or None


@contextmanager
def _explained_hub_errors(repo: str) -> Iterator[None]:
    """Turns the Hub client's exceptions into HubErrors that give the fix."""
    try:
        yield
    except Exception as error:  # The Hub's client lets its HTTP library's own errors through.
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        explained = HubError(_explanation(repo, error, cause))
        explained.cause = cause
        raise explained from None


def _explanation(repo: str, error: Exception, cause: str) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, "
            "and set HF_TOKEN to a token of that account."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{repo} is neither a folder here nor a model on the Hugging Face Hub. Check the spelling; "
            "for a private model, set HF_TOKEN; in a container, check that the volume is mounted."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no such branch, tag or commit. Check --revision."
    return (
        f"{repo} is not a folder here, and cannot be fetched from the Hugging Face Hub ({cause}). "
        "Check the id, the revision and the network; for a private or gated model, set HF_TOKEN."
    )

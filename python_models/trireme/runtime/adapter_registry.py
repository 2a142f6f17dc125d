"""The supervisor's record of the adapters, which outlives the engine, and the changes that it makes to them.

A change has two phases, so that all ranks make it or none does. Each rank stages it in a thread, and says whether it
could. Then all switch to it between two steps. One change is under way at a time, and it adds at most one adapter.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count

from trireme.checkpoint.files import is_local
from trireme.checkpoint.fingerprint import Fingerprint
from trireme.checkpoint.source import Source
from trireme.config.callers import NO_ADAPTER_UPDATES
from trireme.config.errors import EngineError, LoadError, RequestError, TriremeError
from trireme.config.options import split_revision
from trireme.preflight.setup import Setup
from trireme.runtime.messages import DiscardAdapters, ServedAdapter, StageAdapters, SwitchAdapters
from trireme.runtime.processes import EngineProcesses

log = logging.getLogger(__name__)

_MOST_NAME_CHARACTERS = 128
_MOST_PATH_CHARACTERS = 1024
_MOST_LOADS = 64  # At once, as each has a thread.
_MOST_DEATHS = 2  # Of the engine, while it loads one adapter. The first may have had another cause.


@dataclass
class _Load:
    name: str
    done: Future[None] = field(default_factory=Future)
    found: Fingerprint | RequestError | None = None  # Set by its thread, once the files are on this host.
    deaths: int = 0


@dataclass
class _Change:
    adapters: list[ServedAdapter]  # All that the ranks will hold after it. The last is that of `load`.
    load: _Load | None = None
    switching: bool = False
    began: float = field(default_factory=time.monotonic)


class AdapterRegistry:
    """Not thread-safe. Its futures are resolved on the thread that calls it."""

    def __init__(self, setup: Setup) -> None:
        self._allows_updates = setup.options.allow_adapter_updates
        self._held = ServedAdapter.all_of(setup)  # By the ranks. An unloaded one stays until its requests have ended.
        self._served = {adapter.name: adapter for adapter in self._held}
        self.names = tuple(self._served)  # Those that a new request may choose.
        self._loads: dict[str, _Load] = {}
        self._change: _Change | None = None
        self._numbers = count(1)
        self._closed = ""  # Why no more can be loaded.
        self.lost: dict[str, str] = {}  # By name: why an adapter did not survive a restart.

    @property
    def is_fetching(self) -> bool:
        return any(load.found is None for load in self._loads.values())

    @property
    def seconds_in_change(self) -> float:
        return time.monotonic() - self._change.began if self._change else 0

    def id_of(self, name: str) -> str:
        if name not in self._served:
            raise RequestError(self.lost.get(name) or f"The adapter {name!r} has been unloaded. Load it again.")
        return self._served[name].id

    def load(self, name: str, path: str) -> Future[None]:
        if error := self._obstacle_to_load(name, path):
            return _resolved(error)
        load = self._loads[name] = _Load(name)
        threading.Thread(target=_fetch, args=(load, path), name="adapter", daemon=True).start()
        return load.done

    def unload(self, name: str) -> Future[None]:
        if not self._allows_updates:
            return _resolved(RequestError(NO_ADAPTER_UPDATES))
        if name in self._loads:
            return _resolved(RequestError(f"The adapter {name!r} is still being loaded. Wait for that to end."))
        if not self._served.pop(name, None):
            known = ", ".join(self._served) or "none"
            return _resolved(RequestError(f"There is no adapter {name[:100]!r}. Loaded: {known}."))
        self.names = tuple(self._served)
        log.info("The adapter %r is unloaded.", name)
        return _resolved(None)

    def advance(self, processes: EngineProcesses, ids_in_use: Callable[[], set[str]]) -> None:
        """Takes the next step of any change. The ranks must be ready."""
        if self._change and (verdict := processes.verdict()):
            self._go_on(self._change, verdict.refusal, processes)
        for load in list(self._loads.values()):
            if isinstance(load.found, RequestError):
                self._finish(load, load.found)
        if not self._change and (change := self._next_change(ids_in_use)):
            self._change = change
            processes.send_to_all(StageAdapters(change.adapters))

    def engine_died(self, cause: str) -> bool:
        """Returns whether it was loading an adapter, which may then be to blame."""
        change, self._change = self._change, None
        if not (change and (load := change.load)):
            return False
        load.deaths += 1
        if load.deaths == _MOST_DEATHS:
            died = f"The engine died {load.deaths} times while it loaded the adapter {load.name!r}."
            self._finish(load, EngineError(f"{died} Check its files, and that memory has room for it. {cause}"))
        return True

    def drop(self, id: str, cause: str) -> str:
        """Forgets an adapter that a new engine could not load. Returns what to tell its requests."""
        fix = "Load it again" if self._allows_updates else "Restart the server"
        reason = f"The engine restarted without this request's adapter. {cause} {fix} to use what is there now."
        [adapter] = [each for each in self._held if each.id == id]
        self._held.remove(adapter)
        if self._served.get(adapter.name) is adapter:
            del self._served[adapter.name]
            self.names = tuple(self._served)
            self.lost[adapter.name] = reason
        log.warning("The adapter %r is dropped. %s %s to use what is there now.", adapter.name, cause, fix)
        return reason

    def for_restart(self, ids_in_use: set[str]) -> list[ServedAdapter]:
        """Those that a new engine must hold."""
        self._held = self._needed(ids_in_use)
        return self._held

    def close(self, reason: str) -> None:
        self._closed = self._closed or reason
        for load in list(self._loads.values()):
            self._finish(load, EngineError(self._closed))

    def _obstacle_to_load(self, name: str, path: str) -> TriremeError | None:
        if not self._allows_updates:
            return RequestError(NO_ADAPTER_UPDATES)
        if not 0 < len(name) <= _MOST_NAME_CHARACTERS or "," in name or not name.isprintable() or name != name.strip():
            return RequestError(
                f"lora_name cannot be {name[:100]!r}. Use 1 to {_MOST_NAME_CHARACTERS} printable characters, with no "
                "comma, and no space at either end."
            )
        if not 0 < len(path) <= _MOST_PATH_CHARACTERS or not path.isprintable():
            return RequestError(f"lora_path cannot be {path[:100]!r}. Give a folder on the server, or a Hub id.")
        if name in self._served or name in self._loads:
            return RequestError(f"There is already an adapter {name!r}. Unload it first, or choose another lora_name.")
        if len(self._loads) >= _MOST_LOADS:
            return EngineError(f"{_MOST_LOADS} adapters are being loaded already. Send the request again later.")
        return EngineError(self._closed) if self._closed else None

    def _needed(self, ids_in_use: set[str]) -> list[ServedAdapter]:
        ids = ids_in_use | {adapter.id for adapter in self._served.values()}
        return [adapter for adapter in self._held if adapter.id in ids]

    def _next_change(self, ids_in_use: Callable[[], set[str]]) -> _Change | None:
        """Memory is freed before more is asked for."""
        if len(self._held) > len(self._served) and len(needed := self._needed(ids_in_use())) < len(self._held):
            return _Change(needed)
        for load in self._loads.values():
            if isinstance(load.found, Fingerprint):
                taken = {adapter.slot for adapter in self._held}
                slot = next(slot for slot in count(1) if slot not in taken)
                id = f"{load.name},{next(self._numbers)}"  # No name has a comma.
                return _Change([*self._held, ServedAdapter(load.name, id, slot, load.found)], load)
        return None

    def _go_on(self, change: _Change, refusal: str, processes: EngineProcesses) -> None:
        """All ranks have answered the change's last phase."""
        if not refusal and not change.switching:
            change.switching = True
            return processes.send(SwitchAdapters())
        self._change = None
        if refusal:
            processes.send_to_all(DiscardAdapters())
        if not change.load:
            self._held = change.adapters
            if refusal:
                log.warning("The memory of unloaded adapters is freed only with the next change. %s", refusal)
        elif refusal:
            self._finish(change.load, RequestError(refusal))
        else:
            self._held = change.adapters
            adapter = self._served[change.load.name] = change.adapters[-1]
            self.names = tuple(self._served)
            self.lost.pop(adapter.name, None)
            log.info("The adapter %r is loaded from %s.", adapter.name, adapter.files.source.name)
            self._finish(change.load, None)

    def _finish(self, load: _Load, error: TriremeError | None) -> None:
        del self._loads[load.name]
        if error:
            log.warning("The adapter %r was not loaded. %s", load.name, error)
        _resolve(load.done, error)


def _fetch(load: _Load, path: str) -> None:
    try:
        place, revision = split_revision(path)
        if is_local(place) and not os.path.isdir(os.path.expanduser(place)):
            raise LoadError(f"The server has no folder {place}. Give the folder that PEFT saved, or a Hub id.")
        source = Source.find(place, revision, refresh=True).as_adapter()
        source.headers()
        load.found = Fingerprint.of(source)
    except LoadError as error:
        load.found = RequestError(str(error))
    except Exception as error:  # The load must end, whatever the files hold.
        load.found = RequestError(f"Cannot read {path} ({type(error).__name__}: {error}). Give what PEFT saved.")


def _resolved(error: TriremeError | None) -> Future[None]:
    future: Future[None] = Future()
    _resolve(future, error)
    return future


def _resolve(future: Future[None], error: TriremeError | None) -> None:
    if not future.set_running_or_notify_cancel():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(None)

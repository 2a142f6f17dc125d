"""The threads that tokenize slow requests, shared so that no client's request keeps another's waiting."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

log = logging.getLogger(__name__)

_THREADS = 2  # In each lane.
_Memo = TypeVar("_Memo")


class Lanes(Generic[_Memo]):
    """Small tasks and large ones have threads of their own. The tasks of a group run in turn, and so take only one."""

    def __init__(self, new_memo: Callable[[], _Memo]) -> None:
        """Tasks that wait behind each other in a group are all given one memo."""
        self._new_memo = new_memo
        self._pools = {is_large: ThreadPoolExecutor(_THREADS) for is_large in (False, True)}
        self._groups: dict[tuple[object, bool], deque[Callable[[_Memo], None]]] = {}
        self._lock = threading.Lock()

    def submit(self, task: Callable[[_Memo], None], is_large: bool, group: str = "") -> None:
        key = (group or object(), is_large)
        with self._lock:
            if key not in self._groups:
                self._groups[key] = deque()
                self._pools[is_large].submit(self._run_group, key)
            self._groups[key].append(task)

    def close(self) -> None:
        """Waits for all tasks."""
        for pool in self._pools.values():
            pool.shutdown()

    def _run_group(self, key: tuple[object, bool]) -> None:
        memo = self._new_memo()
        while task := self._next_task(key):
            try:
                task(memo)
            except Exception:  # The rest of its group must still run.
                log.warning("A request could not be answered", exc_info=True)

    def _next_task(self, key: tuple[object, bool]) -> Callable[[_Memo], None] | None:
        with self._lock:
            if self._groups[key]:
                return self._groups[key].popleft()
            del self._groups[key]
            return None

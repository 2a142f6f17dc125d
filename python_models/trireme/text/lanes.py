"""The threads that tokenize slow requests, shared so that no client's request keeps another's waiting."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, Literal, TypeVar

log = logging.getLogger(__name__)

Lane = Literal["small", "large", "images"]
# Those for images mostly wait, for a decoder or for a layout. So a bad file is refused without waiting behind them.
_THREADS: dict[Lane, int] = {"small": 2, "large": 2, "images": 16}
_Memo = TypeVar("_Memo")


class Lanes(Generic[_Memo]):
    """Each lane has threads of its own. The tasks of a group run in turn, and so take only one."""

    def __init__(self, new_memo: Callable[[], _Memo]) -> None:
        """Tasks that wait behind each other in a group are all given one memo."""
        self._new_memo = new_memo
        self._pools = {lane: ThreadPoolExecutor(threads) for lane, threads in _THREADS.items()}
        self._groups: dict[tuple[object, Lane], deque[Callable[[_Memo], None]]] = {}
        self._lock = threading.Lock()

    def submit(self, task: Callable[[_Memo], None], lane: Lane, group: str = "") -> None:
        key = (group or object(), lane)
        with self._lock:
            if key not in self._groups:
                self._groups[key] = deque()
                self._pools[lane].submit(self._run_group, key)
            self._groups[key].append(task)

    def close(self) -> None:
        """Waits for all tasks."""
        for pool in self._pools.values():
            pool.shutdown()

    def _run_group(self, key: tuple[object, Lane]) -> None:
        memo = self._new_memo()
        while task := self._next_task(key):
            try:
                task(memo)
            except Exception:  # The rest of its group must still run.
                log.warning("A request could not be answered", exc_info=True)

    def _next_task(self, key: tuple[object, Lane]) -> Callable[[_Memo], None] | None:
        with self._lock:
            if self._groups[key]:
                return self._groups[key].popleft()
            del self._groups[key]
            return None

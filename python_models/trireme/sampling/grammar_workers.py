"""Works on grammars in threads, and rations the time that they take from other requests. No torch here.

A step waits a moment for its grammars. A sequence whose grammar is later than that sits out steps until it is done.
Time decides only when a sequence goes on, and never what its tokens are or whether it fails.
"""

import heapq
import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from trireme.sampling.matchers import COMPILER_STACK_BYTES

# What a job may cost without counting: about one walk through the vocabulary, as sampling takes too.
_FREE_SECONDS_PER_ID = 25e-9
_LEAST_FREE_SECONDS = 0.0002
_SHARE = 0.08  # Of one core, for all that jobs cost beyond that.
_MOST_SAVED_SECONDS = 0.3  # Of that share, while nobody uses it. So a rare costly job is not held up.
_MUCH_CHEAPER = 4  # Times. A job is rationed only for the sake of a request that is so much cheaper.
_PATIENCE_SECONDS = 0.02  # How long a step waits for jobs, beyond their free time.
_DEMOTION_SECONDS = 0.5  # llguidance cannot be interrupted. So a job that is still running gets a low priority.
_LOW_PRIORITY = 15
_POLL_SECONDS = 0.005  # How long an engine that has only jobs to wait for leaves its commands unread.

_stack_size_lock = threading.Lock()  # The size is a setting of the whole process.


@dataclass
class _Job:
    turn: ThreadPoolExecutor | None  # For a job that compiles: the queue of all those with its grammar.
    future: Future[None] = field(init=False)
    seconds: float = 0.0  # The CPU time that it took, once it is done.
    debt: float | None = None  # What it still owes of that. None until it is done and has been charged.


@dataclass
class _Costs:
    """Of one request's masks, in seconds."""

    last: float = 0.0
    usual: float = math.inf  # A moving average.

    def add(self, seconds: float) -> None:
        self.last = seconds
        self.usual = seconds if self.usual == math.inf else 0.9 * self.usual + 0.1 * seconds


class GrammarWorkers:
    """A request has one job at a time. A costly job's result is held back until the share has paid for it.

    That slows a hostile request down even if it fails, and its client sends it again at once.
    """

    def __init__(self, vocab_size: int, shares_cores: bool) -> None:
        """`shares_cores` says that the model runs on the CPU too. If not, the share limits only the steps' waiting."""
        self._free_seconds = max(vocab_size * _FREE_SECONDS_PER_ID, _LEAST_FREE_SECONDS)
        self._shares_cores = shares_cores
        # Apart, so that a quick job never queues behind one that is known to be slow.
        self._compilers = ThreadPoolExecutor(8)
        self._turns: WeakValueDictionary[str, ThreadPoolExecutor] = WeakValueDictionary()  # By grammar.
        self._quick = ThreadPoolExecutor(4)
        self._slow = ThreadPoolExecutor(4)
        self._jobs: dict[str, _Job] = {}  # By request.
        self._costs: dict[str, _Costs] = {}
        self._awaited: list[Future[None]] = []
        self._patience = 0.0
        self._saved = _MOST_SAVED_SECONDS
        self._shared_at = time.monotonic()

    def __bool__(self) -> bool:
        """Whether there is a job that finished() has yet to report."""
        return bool(self._jobs)

    def compile(self, id: str, work: Callable[[], None], patience: float = 0, grammar: str = "") -> None:
        """Starts a request's first job. The next wait() gives it `patience` seconds.

        Jobs with the same `grammar` take turns, or the samples of one HTTP request could fill every thread.
        """
        self._costs[id] = _Costs()
        self._start(self._compilers, id, work, patience, self._turns.setdefault(grammar or id, ThreadPoolExecutor(1)))

    def advance(self, id: str, work: Callable[[], None], patience: float = 0) -> None:
        """Starts a later job. The next wait() gives it `patience` seconds, and a moment if it should be quick."""
        last = self._costs.setdefault(id, _Costs()).last
        is_slow = last > _PATIENCE_SECONDS
        if not is_slow and (self._shares_cores or last <= self._free_seconds + self._saved):
            patience = max(patience, _PATIENCE_SECONDS)
        self._start(self._slow if is_slow else self._quick, id, work, patience)

    def forget(self, id: str) -> None:
        """For a request that has ended, or that needs no masks for now."""
        self._costs.pop(id, None)
        if job := self._jobs.pop(id, None):
            job.future.cancel()

    def wait(self) -> None:
        """Waits for the jobs that have just started, but not for long."""
        wait(self._awaited, self._patience + len(self._awaited) * self._free_seconds)
        self._awaited = []
        self._patience = 0

    def rest(self) -> None:
        """For an engine that has nothing else to do: waits a moment, or until some job is done."""
        if uncharged := [job.future for job in self._jobs.values() if job.debt is None]:
            wait(uncharged, _POLL_SECONDS, FIRST_COMPLETED)
        else:
            time.sleep(_POLL_SECONDS)

    def finished(self, running: Iterable[str]) -> list[tuple[str, BaseException | None]]:
        """The requests whose jobs are done and paid for, with what each raised. `running` are those in the batch."""
        self._share_out()
        done = {id: job for id, job in self._jobs.items() if job.future.done()}
        if not done:
            return []
        for id, job in done.items():
            if job.debt is None and not job.turn:
                self._costs[id].add(job.seconds)
        cheapest = heapq.nsmallest(2, ((self._costs[id].usual if id in self._costs else 0, id) for id in running))
        for id, job in done.items():
            cheapest_other = next((seconds for seconds, other in cheapest if other != id), math.inf)
            if job.seconds <= _MUCH_CHEAPER * cheapest_other:
                job.debt = 0
            elif job.debt is None:
                self._charge(job)
        return [(id, self._jobs.pop(id).future.exception()) for id, job in done.items() if not job.debt]

    def _start(
        self,
        pool: ThreadPoolExecutor,
        id: str,
        work: Callable[[], None],
        patience: float,
        turn: ThreadPoolExecutor | None = None,
    ) -> None:
        job = self._jobs[id] = _Job(turn)
        run = _timed if pool is self._quick else _in_own_thread
        job.future = turn.submit(lambda: pool.submit(run, work, job).result()) if turn else pool.submit(run, work, job)
        if patience:
            self._awaited.append(job.future)
            self._patience = max(self._patience, patience)

    def _charge(self, job: _Job) -> None:
        cost = max(job.seconds - self._free_seconds, 0)
        paid = min(cost, self._saved)
        self._saved -= paid
        job.debt = cost - paid if self._shares_cores else 0

    def _share_out(self) -> None:
        """Divides the share of the time that has passed equally among the jobs that owe some, and saves the rest."""
        now = time.monotonic()
        left = (now - self._shared_at) * _SHARE
        self._shared_at = now
        debts = sorted(((job.debt, job) for job in self._jobs.values() if job.debt), key=lambda pair: pair[0])
        for number, (debt, job) in enumerate(debts):
            paid = min(debt, left / (len(debts) - number))
            job.debt = debt - paid
            left -= paid
        self._saved = min(self._saved + left, _MOST_SAVED_SECONDS)


def _in_own_thread(work: Callable[[], None], job: _Job) -> None:
    """A thread cannot get its priority back, so one that may lose it is used only once."""
    with ThreadPoolExecutor(1) as once:
        with _stack_size_lock:
            usual = threading.stack_size(COMPILER_STACK_BYTES)
            try:
                thread_id = once.submit(threading.get_native_id)
            finally:
                threading.stack_size(usual)
        future = once.submit(_timed, work, job)
        if not wait([future], _DEMOTION_SECONDS).done:
            with suppress(PermissionError):  # The whole process has a still lower priority.
                os.setpriority(os.PRIO_PROCESS, thread_id.result(), _LOW_PRIORITY)
        future.result()


def _timed(work: Callable[[], None], job: _Job) -> None:
    began = time.thread_time()  # It misses the threads of matchers.consume(), which do less than a mask takes.
    try:
        work()
    finally:
        job.seconds = time.thread_time() - began

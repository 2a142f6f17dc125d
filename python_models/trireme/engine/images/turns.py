"""Runs a long computation a piece at a time, between the engine's steps.

A tower's forward pass is transformers' code, which cannot return halfway. So it has a thread of its own, which runs
only while the engine's thread waits for it. Each then has all the cores, and the kernels have one caller at a time.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Generic, TypeVar

Result = TypeVar("Result")
# Takes a function to call at each piece of its work, with that piece's size.
Job = Callable[[Callable[[int], None]], Result]


class _Abandoned(BaseException):
    """Unwinds a job whose result is no longer wanted."""


class Turns(Generic[Result]):
    """Has one job at a time."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Job[Result], Future[Result]]] = SimpleQueue()
        self._job_may_run = threading.Semaphore(0)
        self._turn_is_over = threading.Semaphore(0)
        self._allowed = 0
        self._spent = 0
        self._is_abandoned = False
        threading.Thread(target=self._run_jobs, name="encoder", daemon=True).start()

    def begin(self, job: Job[Result]) -> Future[Result]:
        """The last job must be done. Nothing runs until give()."""
        result: Future[Result] = Future()
        self._is_abandoned = False
        self._jobs.put((job, result))
        return result

    def give(self, work: int) -> int:
        """Lets the unfinished job do so much work, or one piece if that is more. Returns how much it did."""
        self._allowed = work
        self._spent = 0
        self._job_may_run.release()
        self._turn_is_over.acquire()
        return self._spent

    def abandon(self) -> None:
        """Ends the unfinished job."""
        self._is_abandoned = True
        self.give(0)

    def _run_jobs(self) -> None:
        while True:
            self._run(*self._jobs.get())
            self._turn_is_over.release()

    def _run(self, job: Job[Result], result: Future[Result]) -> None:
        self._job_may_run.acquire()
        try:
            result.set_result(job(self._spend))
        except _Abandoned:
            result.cancel()
        except BaseException as error:
            result.set_exception(error)

    def _spend(self, work: int) -> None:
        if self._spent and self._spent + work > self._allowed:
            self._turn_is_over.release()
            self._job_may_run.acquire()
        if self._is_abandoned:
            raise _Abandoned
        self._spent += work

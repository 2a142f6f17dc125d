"""Keeps a server full with a batch's lines, and records each result as it comes."""

import threading
from collections.abc import Callable, Iterable
from queue import SimpleQueue

from trireme.cli.batch.client import GatewayClient
from trireme.cli.batch.input_file import BadLine, LineRequest
from trireme.cli.batch.output_file import Error, OutputFile, Result


class Run:
    """Only the lines in flight are in memory. Each has a thread, and the caller's thread alone writes."""

    def __init__(self, client: GatewayClient, capacity: int, output: OutputFile) -> None:
        self._client = client
        self._capacity = capacity
        self._output = output
        self._in_flight = 0  # In choices, as the server counts.
        self._finished: SimpleQueue[tuple[LineRequest, Result] | Exception] = SimpleQueue()

    def watch(self, check: Callable[[], None]) -> None:
        """Ends the run as soon as `check` raises. It is called over and over, so it must take its time."""

        def keep_checking() -> None:
            try:
                while True:
                    check()
            except Exception as error:
                self._finished.put(error)

        threading.Thread(target=keep_checking, daemon=True).start()

    def answer(self, requests: Iterable[LineRequest | BadLine]) -> None:
        for request in requests:
            number = request.line.number
            if number in self._output.done:
                continue
            if isinstance(request, BadLine):
                error = Error(request.code, request.message, number)
                self._output.write(number, Result.of(request.line, request.custom_id, None, error))
                continue
            while self._in_flight + self._weight(request) > self._capacity or not self._finished.empty():
                self._record_next()
            self._in_flight += self._weight(request)
            # A daemon, as a stop must not wait for long answers.
            threading.Thread(target=self._send, args=(request,), daemon=True).start()
        while self._in_flight:
            self._record_next()

    def _weight(self, request: LineRequest) -> int:
        return min(request.choices, self._capacity)  # A larger one goes alone, and the server may refuse it.

    def _send(self, request: LineRequest) -> None:
        try:
            self._finished.put((request, self._client.answer(request)))
        except Exception as error:
            self._finished.put(error)

    def _record_next(self) -> None:
        finished = self._finished.get()
        if isinstance(finished, Exception):
            raise finished
        request, result = finished
        self._output.write(request.line.number, result)
        self._in_flight -= self._weight(request)

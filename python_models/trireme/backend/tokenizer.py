"""The `tokenizer` model: validates a request, applies the chat template and encodes."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from trireme.backend.tensors import (
    FINAL,
    bytes_response,
    error_response,
    options_of,
    request_parameters,
    send,
    starting,
    tensor_bytes,
)
from trireme.backend.wire import Question, Tokenized
from trireme.config import callers
from trireme.config.errors import RequestError
from trireme.config.request import INPUTS, SamplingParams, tensor_of
from trireme.preflight.setup import prepare

_SMALL_BYTES = 16 << 10  # A larger request is worked on in a thread, so that others can pass it.


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with starting(args):
            setup = prepare(options_of(args))
            self._tokenizer = setup.tokenizer()
            self._limits = setup.limits
        self._threads, self._capacity = ThreadPoolExecutor(2), setup.options.max_concurrent_requests
        self._places = threading.Semaphore(self._capacity)

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._take(request) for request in requests]

    def finalize(self) -> None:
        self._threads.shutdown()

    def _take(self, request: Any) -> Any:
        began, parameters = time.monotonic(), request_parameters(request)
        caller = parameters.pop(callers.PARAMETER, "")
        arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        if sum(map(tensor_bytes, arrays.values())) <= _SMALL_BYTES and "guided_decoding_guide" not in arrays:
            return self._answer(arrays, parameters, caller, began)
        if not self._places.acquire(blocking=False):
            return error_response(callers.overloaded(self._capacity), "UNAVAILABLE", caller)
        sender = request.get_response_sender()

        def work() -> None:
            response = self._answer(arrays, parameters, caller, began)
            self._places.release()
            send(sender, response, FINAL, caller)

        self._threads.submit(work)
        return None

    def _answer(self, arrays: dict[str, Any], parameters: dict[str, Any], caller: Any, began: float) -> Any:
        try:
            for name in parameters.keys() & INPUTS.keys():
                raise RequestError(f"{name} was sent as a request parameter. Send it as an input tensor.")
            values = parameters | {name: _value(name, array) for name, array in arrays.items()}
            fields = SamplingParams.parse(values | ({"stream": False} if caller == "unary" else {}))
            return bytes_response("request", msgspec.msgpack.encode(self._message(fields, caller, began)))
        except RequestError as error:
            return error_response(str(error), "INVALID_ARG", caller)
        except BaseException as error:  # Rust's panics too. In a thread, any would leave its request unanswered.
            return error_response(f"The tokenizer failed: {type(error).__name__}: {error}", "INTERNAL", caller)

    def _message(self, fields: SamplingParams, caller: Any, began: float) -> Tokenized | Question:
        if caller == "status":
            return Question()
        if caller == "tokens":
            return Question(msgspec.json.encode(self._tokenizer.spans(fields)))
        if caller not in ("", "unary", "gateway"):
            raise RequestError(f"Unknown field {callers.PARAMETER}.")
        request = self._tokenizer.tokenize(fields, self._limits)
        request.check(self._limits)
        return Tokenized(request, caller, time.monotonic() - began)


def _value(name: str, array: Any) -> Any:
    if len(array) != 1:
        raise RequestError(f"{name} has the shape {list(array.shape)}. Send one request at a time, with a leading 1.")
    values = array.ravel().tolist()
    return values if tensor_of(INPUTS[name]).many else values[0]

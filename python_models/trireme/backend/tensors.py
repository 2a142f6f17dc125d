"""Reading Triton's requests and sending its responses, through the Python backend's API."""

from __future__ import annotations  # Triton adds its classes to pb_utils only after it has imported this module.

import json
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from trireme import host
from trireme.config.callers import Caller, ErrorCode, split_code, with_code

log = logging.getLogger(__name__)

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL  # The flag that ends a request's responses.
_LARGE_BYTES = 64 << 10


class ResponseSender(Protocol):
    """What a request's get_response_sender() returns."""

    def send(self, response: pb_utils.InferenceResponse | None, flags: int) -> None: ...

    def is_cancelled(self) -> bool: ...


def request_parameters(request: pb_utils.InferenceRequest) -> dict[str, Any]:
    """Triton's /generate makes a parameter of each JSON key that is not an input, so a misspelt field shows up here."""
    try:
        return dict(json.loads(request.parameters() or "{}"))
    except ValueError:  # This name completes the message "Unknown field …".
        return {"whose name or value is not valid UTF-8": True}


def request_id(request: pb_utils.InferenceRequest) -> str:
    """The `id` that its client gave, which Triton passes to each step. Empty if there is none, or it is not UTF-8."""
    try:
        return str(request.request_id())
    except UnicodeError:
        return ""


def input_bytes(request: pb_utils.InferenceRequest, name: str) -> bytes:
    """The contents of a UINT8 input."""
    data: bytes = pb_utils.get_input_tensor_by_name(request, name).as_numpy().tobytes()
    return data


def size_in_bytes(array: NDArray[Any]) -> int:
    """Includes the strings that an array of objects points to."""
    strings = sum(map(len, array.ravel())) if array.dtype == object else 0
    return array.nbytes + strings


def bytes_response(name: str, data: bytes) -> pb_utils.InferenceResponse:
    """A response with one UINT8 output, of shape [1, len(data)]."""
    array = np.frombuffer(data, np.uint8)[None].copy()
    return pb_utils.InferenceResponse([pb_utils.Tensor(name, array)])


def error_response(message: str, code: ErrorCode, caller: Caller = "") -> pb_utils.InferenceResponse:
    """Trireme's own callers get the code in the message too."""
    text = with_code(message, code) if caller else message
    return pb_utils.InferenceResponse([], error=pb_utils.TritonError(text, getattr(pb_utils.TritonError, code)))


def send(
    sender: ResponseSender,
    response: pb_utils.InferenceResponse | None,
    flags: int = 0,
    caller: Caller = "",
    may_be_large: bool = True,
) -> bool:
    """Sends a response. If /dev/shm cannot hold it, this ends the request with an error instead, and returns False.

    Measuring a response takes time, which `may_be_large=False` saves.
    """
    # A send with FINAL closes the sender even if it fails, and no error could follow. So a large one goes without it.
    flag_apart = flags and may_be_large and response is not None and _is_large(response)
    try:
        if flag_apart:
            sender.send(response, flags=0)
            sender.send(None, flags=flags)
        else:
            sender.send(response, flags=flags)
    except pb_utils.TritonModelException as error:
        message = f"Triton could not take the response ({str(error)[:200]}). {host.MORE_SHARED_MEMORY}"
        log.warning("%s", message)
        with suppress(pb_utils.TritonModelException):
            sender.send(error_response(message, "INTERNAL", caller), flags=FINAL)
        return False
    return True


def forward_in_thread(
    call: pb_utils.InferenceRequest,
    sender: ResponseSender,
    answer_of: Callable[[pb_utils.InferenceResponse], pb_utils.InferenceResponse | None],
) -> None:
    """Calls the ensemble, and sends the client one response: its error, or the last that `answer_of` has made."""

    def forward() -> None:
        answer = error_response("The ensemble ended without an answer. Send the request again.", "UNAVAILABLE")
        try:
            for response in call.exec(decoupled=True):
                if response.has_error():
                    message, code = split_code(response.error().message())
                    answer = error_response(message, code or "INTERNAL")
                elif response.output_tensors():  # Or it carries only the FINAL flag.
                    answer = answer_of(response) or answer
        finally:
            sender.send(answer, flags=FINAL)

    threading.Thread(target=forward, daemon=True).start()


def _is_large(response: pb_utils.InferenceResponse) -> bool:
    return sum(size_in_bytes(tensor.as_numpy()) for tensor in response.output_tensors()) > _LARGE_BYTES

"""What the Triton models share: their settings, logging, tensors and errors."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from trireme import host
from trireme.config.callers import with_code
from trireme.config.errors import LoadError, TriremeError
from trireme.config.options import LOG_MARK, MODEL_PROCESS, ModelOptions

log = logging.getLogger("trireme")

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_LARGE_BYTES = 64 << 10


@contextmanager
def starting(args: dict[str, str]) -> Iterator[None]:
    """Sets up logging, and states a failed start in one line before Triton wraps it in a traceback."""
    if not log.handlers:
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(logging.Formatter(f"{LOG_MARK} %(levelname)s %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
    log.info(MODEL_PROCESS, args["model_name"], os.getpid())
    _hide_shared_memory()
    try:
        yield
    except TriremeError as error:
        log.log(logging.ERROR if isinstance(error, LoadError) else logging.CRITICAL, "%s", error)
        raise pb_utils.TritonModelException(str(error)) from None


def parameters_of(args: dict[str, str]) -> dict[str, str]:
    parameters = json.loads(args["model_config"]).get("parameters", {})
    return {name: value["string_value"] for name, value in parameters.items()}


def options_of(args: dict[str, str]) -> ModelOptions:
    return ModelOptions.from_parameters(parameters_of(args))


def request_parameters(request: Any) -> dict[str, Any]:
    """/generate turns a JSON key that is no input into a parameter, so a typo shows up here."""
    try:
        return dict(json.loads(request.parameters() or "{}"))
    except ValueError:
        return {"whose name or value is not valid UTF-8": True}


def bytes_response(name: str, data: bytes) -> Any:
    return pb_utils.InferenceResponse([pb_utils.Tensor(name, np.frombuffer(data, np.uint8)[None].copy())])


def input_bytes(request: Any, name: str) -> bytes:
    data: bytes = pb_utils.get_input_tensor_by_name(request, name).as_numpy().tobytes()
    return data


def error_response(message: str, code: str, caller: str = "") -> Any:
    """`code` names one of TritonError's, such as INVALID_ARG."""
    error = pb_utils.TritonError(with_code(message, code) if caller else message, getattr(pb_utils.TritonError, code))
    return pb_utils.InferenceResponse([], error=error)


def send(sender: Any, response: Any, flags: int = 0, caller: str = "", large: bool = True) -> bool:
    """If /dev/shm cannot hold the response, this ends the request with an error instead, and returns False."""
    # A final response that fails has closed its sender all the same, so one that may be large goes ahead of the flag.
    apart = (
        flags
        and large
        and response
        and sum(tensor_bytes(t.as_numpy()) for t in response.output_tensors()) > _LARGE_BYTES
    )
    try:
        sender.send(response, flags=0 if apart else flags)
        if apart:
            sender.send(None, flags=flags)
    except pb_utils.TritonModelException as error:
        message = f"Triton could not take the response ({str(error)[:200]}). {host.MORE_SHARED_MEMORY}"
        log.warning("%s", message)
        with suppress(pb_utils.TritonModelException):
            sender.send(error_response(message, "INTERNAL", caller), flags=FINAL)
        return False
    return True


def tensor_bytes(array: Any) -> int:
    return int(array.nbytes + (sum(map(len, array.ravel())) if array.dtype == object else 0))


def _hide_shared_memory() -> None:
    """Both ends now have the region open. Without a name, no other user can read it, and no kill can leave it."""
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    for argument in Path("/proc/self/cmdline").read_text(errors="replace").split("\0")[1:]:
        region = f"/dev/shm/{argument.lstrip('/')}"
        if f" {region}\n" in mapped:
            with suppress(OSError):
                os.unlink(region)

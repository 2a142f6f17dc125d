"""What the Triton models share: their settings, logging, tensors and errors."""

import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from trireme.errors import LoadError, TriremeError
from trireme.options import LOG_MARK, ModelOptions

log = logging.getLogger("trireme")

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
# A request parameter by which `ensemble_unary` asks the ensemble for one response, after heartbeats.
UNARY_PARAMETER = "trireme_unary"


@contextmanager
def starting() -> Iterator[None]:
    """Sets up logging, and states a failed start in one line before Triton wraps it in a traceback."""
    if not log.handlers:
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(logging.Formatter(f"{LOG_MARK} %(levelname)s %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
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


def error_response(message: str, code: str, *, for_unary: bool = False) -> Any:
    """`code` names one of TritonError's, such as INVALID_ARG."""
    if for_unary:  # A call from one model to another keeps an error's text, but not its code.
        message = f"<{code}>{message}"
    error = pb_utils.TritonError(message, getattr(pb_utils.TritonError, code))
    return pb_utils.InferenceResponse([], error=error)


def unary_error_response(message: str) -> Any:
    """Restores the code that error_response put in the text."""
    match = re.search("<(INVALID_ARG|UNAVAILABLE|INTERNAL|CANCELLED)>", message)
    return error_response(message[match.end() :], match[1]) if match else error_response(message, "INTERNAL")

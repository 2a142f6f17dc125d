"""The `ensemble_unary` model: a front for clients that cannot call a decoupled model."""

import threading
from typing import Any

import triton_python_backend_utils as pb_utils

from trireme.backend.cancel import cancel
from trireme.backend.tensors import FINAL, error_response, parameters_of, request_parameters, starting
from trireme.config import callers
from trireme.config.request import OUTPUTS


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with starting(args):
            self._ensemble = parameters_of(args)["ensemble"]

    def execute(self, requests: list[Any]) -> list[None]:
        """Answers from threads: waiting here would leave the engine one request at a time."""
        for request in requests:
            # Only the parameters' names matter, for the tokenizer to refuse; and a float could not be passed on.
            parameters = dict.fromkeys(request_parameters(request), "") | {callers.PARAMETER: "unary"}
            call = pb_utils.InferenceRequest(
                model_name=self._ensemble,
                inputs=request.inputs(),
                requested_output_names=list(OUTPUTS),
                parameters=parameters,
            )
            threading.Thread(target=_answer, args=(call, request.get_response_sender()), daemon=True).start()
        return [None] * len(requests)


def _answer(call: Any, sender: Any) -> None:
    answer = error_response("The ensemble ended without an answer. Send the request again.", "UNAVAILABLE")
    try:
        for response in call.exec(decoupled=True):
            if response.has_error():
                message, code = callers.split_code(response.error().message())
                answer = error_response(message, code or "INTERNAL")
            elif not response.output_tensors():
                continue
            elif _text(response, "finish_reason"):
                answer = pb_utils.InferenceResponse(response.output_tensors())
            elif sender.is_cancelled():
                cancel(_text(response, "text_output"))  # A heartbeat's text is the request's id.
    finally:
        sender.send(answer, flags=FINAL)


def _text(response: Any, name: str) -> str:
    text: str = pb_utils.get_output_tensor_by_name(response, name).as_numpy().item().decode()
    return text

"""The `ensemble_unary` model: calls the ensemble and returns one response, for clients that cannot stream."""

from __future__ import annotations  # Triton adds its classes to pb_utils only after it has imported this module.

from functools import partial

import triton_python_backend_utils as pb_utils

from trireme.backend.link import cancel
from trireme.backend.startup import InitializeArgs, config_parameters, declared_outputs, starting
from trireme.backend.tensors import ResponseSender, forward_in_thread, request_id, request_parameters
from trireme.config import callers


class TritonPythonModel:
    def initialize(self, args: InitializeArgs) -> None:
        with starting(args):
            self._ensemble = config_parameters(args)["ensemble"]
            self._outputs = declared_outputs(args)

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[None]:
        """Answers each request from a thread. Waiting here would give the engine only one request at a time."""
        for request in requests:
            # The tokenizer refuses any parameter by its name. Values are dropped, as Triton cannot pass on a float.
            parameters = dict.fromkeys(request_parameters(request), "") | {callers.PARAMETER: "unary"}
            call = pb_utils.InferenceRequest(
                model_name=self._ensemble,
                inputs=request.inputs(),
                requested_output_names=self._outputs,
                parameters=parameters,
                request_id=request_id(request),
            )
            sender = request.get_response_sender()
            forward_in_thread(call, sender, partial(_answer, sender))
        return [None] * len(requests)


def _answer(sender: ResponseSender, response: pb_utils.InferenceResponse) -> pb_utils.InferenceResponse | None:
    """None for a heartbeat, whose text is the request's id."""
    if _string_output(response, "finish_reason"):
        return pb_utils.InferenceResponse(response.output_tensors())
    if sender.is_cancelled():
        cancel(_string_output(response, "text_output"))
    return None


def _string_output(response: pb_utils.InferenceResponse, name: str) -> str:
    text: str = pb_utils.get_output_tensor_by_name(response, name).as_numpy().item().decode()
    return text

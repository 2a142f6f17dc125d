"""The `ensemble_adapters` model: loads and unloads LoRA adapters for Triton's own clients."""

from __future__ import annotations  # Triton adds its classes to pb_utils only after it has imported this module.

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from trireme.backend.gateway_wire import REQUEST_TENSOR, RESPONSE_TENSOR, PackedRequest, PackedResponse
from trireme.backend.startup import InitializeArgs, config_parameters, starting
from trireme.backend.tensors import error_response, forward_in_thread
from trireme.config import callers
from trireme.config.callers import AdapterUpdate, Status


class TritonPythonModel:
    def initialize(self, args: InitializeArgs) -> None:
        with starting(args):
            self._ensemble = config_parameters(args)["ensemble"]

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse | None]:
        return [self._start(request) for request in requests]

    def _start(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse | None:
        """Answers from a thread, as an adapter may first have to be downloaded."""
        try:
            values = {tensor.name(): tensor.as_numpy().item().decode() for tensor in request.inputs()}
            update = msgspec.convert(values, AdapterUpdate)
        except (UnicodeError, msgspec.ValidationError) as error:
            return error_response(f"{error}. Send the action load or unload, with names in UTF-8.", "INVALID_ARG")
        packed = np.array([[msgspec.msgpack.encode(PackedRequest({}, adapter_update=update))]], np.object_)
        call = pb_utils.InferenceRequest(
            model_name=self._ensemble,
            inputs=[pb_utils.Tensor(REQUEST_TENSOR, packed)],
            requested_output_names=[RESPONSE_TENSOR],
            parameters={callers.PARAMETER: "adapters"},
        )
        forward_in_thread(call, request.get_response_sender(), _adapter_names)
        return None


def _adapter_names(response: pb_utils.InferenceResponse) -> pb_utils.InferenceResponse:
    bundle = response.output_tensors()[0].as_numpy().item()
    [reply] = msgspec.msgpack.decode(bundle, type=list[PackedResponse])
    names = [name.encode() for name in msgspec.json.decode(reply.text, type=Status).limits.adapters]
    return pb_utils.InferenceResponse([pb_utils.Tensor("lora_names", np.array(names, np.object_))])

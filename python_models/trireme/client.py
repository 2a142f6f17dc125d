"""Calling the ensemble over gRPC: a request's tensors, and a blocking client for the command line and benchmarks."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, fields
from queue import SimpleQueue
from typing import Any

import msgspec
import numpy as np
from tritonclient.grpc import InferenceServerClient, InferInput, InferRequestedOutput, InferResult
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from trireme.config import callers
from trireme.config.errors import EngineError, LoadError, RequestError
from trireme.config.options import DEFAULT_NAME, model_name
from trireme.config.request import INPUTS, SamplingParams, tensor_of
from trireme.config.sampling_defaults import SamplingDefaults
from trireme.text.details import TokenDetails

_OUTPUTS = [InferRequestedOutput(name) for name in ("text_output", "output_ids", "token_details", "finish_reason")]


def input_tensor(name: str, value: Any) -> InferInput:
    tensor = tensor_of(INPUTS[name])
    datatype = "BYTES" if tensor.datatype == "STRING" else tensor.datatype
    array = np.array([value if tensor.many else [value]], triton_to_np_dtype(datatype))  # [1, values]
    return InferInput(name, array.shape, datatype).set_data_from_numpy(array)


def _input_tensors(params: SamplingParams, always: Collection[str]) -> list[InferInput]:
    """A tensor for each field that differs from its default, and for those named in `always`.

    The values are checked first, because one that does not fit its tensor's type would wrap around or fail to encode.
    """
    checked = SamplingParams.parse(params.changed())
    if checked.input_ids == ():
        raise RequestError("The prompt is empty. Send some text.")
    return [input_tensor(name, getattr(checked, name)) for name in {*checked.changed(), *always}]


@dataclass(frozen=True)
class Output:
    """One response of the ensemble."""

    text: str
    token_ids: list[int]
    details: TokenDetails
    finish_reason: str  # Empty until the last response.


class Client:
    """A connection to a running server. It carries one request at a time."""

    def __init__(self, address: str, name: str = DEFAULT_NAME) -> None:
        """`address` is the HOST:PORT of Triton's gRPC service, and `name` is the ensemble's."""
        self._address = address
        self._name = name
        try:
            self._triton = InferenceServerClient(address)
            config = self._triton.get_model_config(model_name(name, "llm"), client_timeout=10).config
        except InferenceServerException as error:
            raise LoadError(
                f"No Trireme server answers at {address} ({error.message()}). "
                "Start one with `trireme serve`, or set --hostname, --grpc-port and --name."
            ) from None
        # Those of its config.pbtxt, which hold the model flags.
        self.parameters = {key: value.string_value for key, value in config.parameters.items()}

    def generate(self, params: SamplingParams, unset: Collection[str] = ()) -> Iterator[Output]:
        """Yields the responses to one request. Closing the iterator early cancels the request.

        Only the sampling fields named in `unset` are left to the server's --generation-config.
        """
        has_defaults = self.parameters.get("generation_config") == "auto"
        always = [entry.name for entry in fields(SamplingDefaults) if has_defaults and entry.name not in unset]
        inputs = _input_tensors(params, always)
        results: SimpleQueue[InferResult | InferenceServerException] = SimpleQueue()
        # The header triton_grpc_error would keep an error's code too, but can crash Triton 2.51.
        parameters = {callers.PARAMETER: "client"}
        self._triton.start_stream(lambda result, error: results.put(error or result))
        finished = False
        try:
            self._triton.async_stream_infer(self._name, inputs, outputs=_OUTPUTS, parameters=parameters)
            while not finished:
                result = results.get()
                if isinstance(result, InferenceServerException):
                    message, code = callers.split_code(result.message())
                    finished = code is not None  # Our own errors end the request.
                    if code == "INVALID_ARG":
                        raise RequestError(message)
                    raise EngineError(f"The request to {self._address} failed: {message}")
                output = _read_output(result)
                finished = bool(output.finish_reason)
                yield output
        finally:
            self._triton.stop_stream(cancel_requests=not finished)

    def close(self) -> None:
        self._triton.close()


def _read_output(result: InferResult) -> Output:
    return Output(
        text=result.as_numpy("text_output").item().decode(),
        token_ids=result.as_numpy("output_ids").ravel().tolist(),
        details=msgspec.json.decode(result.as_numpy("token_details").item() or b"{}", type=TokenDetails),
        finish_reason=result.as_numpy("finish_reason").item().decode(),
    )

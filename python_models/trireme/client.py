"""A streaming gRPC client of the ensemble, for the command line."""

from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any

import numpy as np
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from trireme.config.errors import EngineError, LoadError, RequestError
from trireme.config.options import DEFAULT_NAME, model_name
from trireme.config.request import INPUTS, OUTPUTS, SamplingParams, tensor_of


class Client:
    """Carries one request at a time."""

    def __init__(self, address: str, name: str = DEFAULT_NAME) -> None:
        self._address, self._name, llm = address, name, model_name(name, "llm")
        try:
            self._triton = grpc.InferenceServerClient(address)
            parameters = self._triton.get_model_config(llm, client_timeout=10).config.parameters
        except InferenceServerException as error:
            raise LoadError(
                f"No Trireme server answers at {address} ({error.message()}). "
                "Start one with `trireme serve`, or set --hostname, --grpc-port and --name."
            ) from None
        self.parameters = {name: value.string_value for name, value in parameters.items()}

    def stream(self, output: str, **values: Any) -> Iterator[Any]:
        """Takes request fields, and yields this output of each response."""
        SamplingParams.parse(values)
        results: SimpleQueue[tuple[Any, Any]] = SimpleQueue()
        # With this header a failure ends the stream with a status, which tells whose fault it was.
        self._triton.start_stream(
            lambda result, error: results.put((result, error)), headers={"triton_grpc_error": "true"}
        )
        finished = False
        try:
            inputs = [_input(name, value) for name, value in values.items() if value is not None]
            self._triton.async_stream_infer(
                self._name, inputs, outputs=[*map(grpc.InferRequestedOutput, (output, "finish_reason"))]
            )
            while not finished:
                result, error = results.get()
                if error:
                    if "INVALID_ARGUMENT" in str(error.status()):
                        raise RequestError(error.message())
                    raise EngineError(f"The request to {self._address} failed: {error.message()}")
                finished = bool(result.as_numpy("finish_reason").item())
                yield _output(result.as_numpy(output), OUTPUTS[output].many)
        finally:
            self._triton.stop_stream(cancel_requests=not finished)

    def close(self) -> None:
        self._triton.close()


def _input(name: str, value: Any) -> Any:
    tensor = tensor_of(INPUTS[name])
    datatype = "BYTES" if tensor.datatype == "STRING" else tensor.datatype
    array = np.array([value if tensor.many else [value]], triton_to_np_dtype(datatype))
    return grpc.InferInput(name, array.shape, datatype).set_data_from_numpy(array)


def _output(array: Any, many: bool) -> Any:
    if many:
        return array.ravel().tolist()
    value = array.item()
    return value.decode() if isinstance(value, bytes) else value

"""The ensemble, over asynchronous gRPC."""

import asyncio
import struct
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

import grpc
import msgspec
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import triton_to_np_dtype

from trireme.config import callers
from trireme.config.errors import RequestError
from trireme.config.request import INPUTS, SamplingParams, tensor_of
from trireme.gateway.errors import Kind, Refusal

_OUTPUTS = ("text_output", "token_details", "finish_reason", "num_input_tokens", "num_output_tokens")
_KINDS: dict[str | None, Kind] = {"INVALID_ARG": "validation", "INTERNAL": "generation"}
_CHANNEL = {
    "grpc.max_receive_message_length": -1,
    "grpc.enable_http_proxy": 0,
    "grpc.initial_reconnect_backoff_ms": 200,
    "grpc.max_reconnect_backoff_ms": 1000,
}
_STATUS_SECONDS = 10


@dataclass(frozen=True)
class Piece:
    """One response."""

    text: str
    details: dict[str, Any]
    finish_reason: str
    prompt_tokens: int
    new_tokens: int


class Ensemble:
    def __init__(self, address: str, name: str) -> None:
        self._address, self._name = address, name
        self._channel = grpc.aio.insecure_channel(address, list(_CHANNEL.items()))
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._facts: dict[str, Any] | None = None

    async def close(self) -> None:
        await self._channel.close()

    async def status(self) -> dict[str, Any]:
        """The question passes through all three steps and the engine's supervisor."""
        try:
            async with asyncio.timeout(_STATUS_SECONDS):
                status: dict[str, Any] = await self.ask("status", {})
        except TimeoutError:
            raise Refusal("unavailable", f"The model did not answer within {_STATUS_SECONDS} s.") from None
        self._facts = status
        return status

    async def facts(self) -> dict[str, Any]:
        """A status for what does not change while the model stays loaded."""
        return self._facts or await self.status()

    async def ask(self, question: str, values: Mapping[str, Any]) -> Any:
        async with aclosing(self.generate(values, question)) as pieces:
            return msgspec.json.decode((await anext(pieces)).text)

    async def generate(self, values: Mapping[str, Any], caller: str = "gateway") -> AsyncGenerator[Piece, None]:
        """Takes request fields. Closing the generator cancels the request."""
        call = self._stub.ModelStreamInfer(iter([self._request(values, caller)]))
        try:
            while (response := await call.read()) is not grpc.aio.EOF:
                if response.error_message:
                    await _end(call)
                    raise self._refusal(response.error_message)
                if not response.infer_response.outputs:
                    continue
                piece = _piece(response.infer_response)
                if last := piece.finish_reason or caller != "gateway":
                    await _end(call)
                yield piece
                if last:
                    return
            raise self._refusal("the answer was cut short")
        except grpc.RpcError as error:
            raise self._refusal(error.details()) from None
        finally:
            call.cancel()

    def _request(self, values: Mapping[str, Any], caller: str) -> Any:
        try:
            fields = SamplingParams.parse(values)
        except RequestError as error:
            raise Refusal("validation", str(error)) from None
        request = service_pb2.ModelInferRequest(model_name=self._name, outputs=[{"name": name} for name in _OUTPUTS])
        request.parameters[callers.PARAMETER].string_param = caller
        for name, value in vars(fields).items():
            if value != INPUTS[name].default:
                tensor = tensor_of(INPUTS[name])
                datatype, items = tensor.datatype.replace("STRING", "BYTES"), value if tensor.many else [value]
                if not items:
                    raise Refusal("validation", "The prompt is empty. Send some text.")
                request.inputs.add(name=name, datatype=datatype, shape=[1, len(items)])
                request.raw_input_contents.append(
                    b"".join(struct.pack("<I", len(data)) + data for data in map(str.encode, items))
                    if datatype == "BYTES"
                    else np.array(items, triton_to_np_dtype(datatype)).tobytes()
                )
        return request

    def _refusal(self, text: str) -> Refusal:
        message, code = callers.split_code(text)
        if code is None:
            self._facts = None  # It may come back as another model.
            message = f"Triton at {self._address} does not serve {self._name}: {message}"
        overloaded = message.startswith(callers.OVERLOADED)
        return Refusal("overloaded" if overloaded else _KINDS.get(code, "unavailable"), message)


async def _end(call: Any) -> None:
    """Lets Triton close a finished stream, so that it is not counted as cancelled."""
    with suppress(TimeoutError, grpc.RpcError):
        async with asyncio.timeout(1):
            while await call.read() is not grpc.aio.EOF:
                pass


def _piece(response: Any) -> Piece:
    raw = {output.name: data for output, data in zip(response.outputs, response.raw_output_contents, strict=True)}
    text, details, reason = (raw[name][4:] for name in _OUTPUTS[:3])  # A string begins with its length.
    prompt_tokens, new_tokens = (int.from_bytes(raw[name], "little") for name in _OUTPUTS[3:])
    return Piece(text.decode(), msgspec.json.decode(details or b"{}"), reason.decode(), prompt_tokens, new_tokens)

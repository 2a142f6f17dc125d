"""The gateway's connection to Triton: an asyncio gRPC client of the ensemble."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import grpc
import msgspec
from tritonclient.grpc.aio import InferenceServerClient, InferRequestedOutput, InferResult

from trireme.backend.gateway_wire import REQUEST_TENSOR, RESPONSE_TENSOR, Detokenized, PackedRequest, PackedResponse
from trireme.client import input_tensor
from trireme.config import callers
from trireme.config.callers import Caller, ErrorCode, Status
from trireme.config.errors import RequestError
from trireme.config.request import SamplingParams
from trireme.gateway.errors import GatewayError, Kind
from trireme.text.details import PromptSpans

_OUTPUTS = [InferRequestedOutput(RESPONSE_TENSOR)]
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # By default gRPC would wait up to two minutes before it tries a restarted Triton again.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
_ERROR_KINDS: dict[ErrorCode, Kind] = {
    "INVALID_ARG": "validation",
    "INTERNAL": "generation",
    "UNAVAILABLE": "unavailable",
    "CANCELLED": "unavailable",
}
_STATUS_SECONDS = 10
_RESPONSE_DECODER = msgspec.msgpack.Decoder(PackedResponse)
_Reply = TypeVar("_Reply")


class EnsembleClient:
    """Carries any number of requests at once. Every failure is raised as a GatewayError."""

    def __init__(self, address: str, name: str) -> None:
        self._address = address
        self._name = name
        self._triton = InferenceServerClient(address, channel_args=_CHANNEL_OPTIONS)
        self._last_status: Status | None = None

    async def close(self) -> None:
        await self._triton.close()

    def generate(self, params: SamplingParams, with_ids: bool = False) -> AsyncGenerator[PackedResponse, None]:
        """Yields the responses to one request. Closing the generator early cancels the request."""
        return self._call(params, "gateway", with_ids)

    async def tokenize(self, params: SamplingParams) -> PromptSpans:
        return await self._query(params, "tokens", PromptSpans)

    async def detokenize(self, ids: Sequence[int]) -> Detokenized:
        return await self._query(SamplingParams(input_ids=tuple(ids)), "text", Detokenized)

    async def status(self) -> Status:
        """Also a health check, because the query passes through all three of the ensemble's steps."""
        try:
            async with asyncio.timeout(_STATUS_SECONDS):
                status = await self._query(SamplingParams(), "status", Status)
        except TimeoutError:
            raise GatewayError("unavailable", f"The model did not answer within {_STATUS_SECONDS} s.") from None
        self._last_status = status
        return status

    async def cached_status(self) -> Status:
        """For what does not change while the model stays loaded, such as its id and its adapters."""
        return self._last_status or await self.status()

    async def _query(self, params: SamplingParams, caller: Caller, reply: type[_Reply]) -> _Reply:
        async with aclosing(self._call(params, caller)) as responses:
            response = await anext(responses)
        return msgspec.json.decode(response.text, type=reply)

    async def _call(
        self, params: SamplingParams, caller: Caller, with_ids: bool = False
    ) -> AsyncGenerator[PackedResponse, None]:
        """Each request has a gRPC stream of its own, because only a whole stream can be cancelled."""
        try:
            checked = SamplingParams.parse(params.changed())  # Not every wrong value can be encoded.
        except RequestError as error:
            raise GatewayError("validation", str(error)) from None
        inputs = [input_tensor(REQUEST_TENSOR, msgspec.msgpack.encode(PackedRequest(checked.changed(), with_ids)))]
        parameters = {callers.PARAMETER: caller}
        stream = self._triton.stream_infer(
            _one_request(model_name=self._name, inputs=inputs, outputs=_OUTPUTS, parameters=parameters)
        )
        try:
            async for result, failure in stream:
                if failure is not None:
                    await _wait_for_close(stream)
                    raise self._translate_error(failure.message())
                response = _read_response(result)
                if response is None:
                    continue
                is_last = response.finish_reason or caller != "gateway"  # A query has only one response.
                if is_last:
                    await _wait_for_close(stream)
                yield response
                if is_last:
                    return
            raise self._translate_error("the answer was cut short")
        except grpc.RpcError as error:
            raise self._translate_error(error.details()) from None
        finally:
            stream.cancel()

    def _translate_error(self, text: str) -> GatewayError:
        message, code = callers.split_code(text)
        if code is None:  # The error is Triton's or gRPC's own, so our models were not reached.
            self._last_status = None  # Triton may come back with another model.
            return GatewayError("unavailable", f"Triton at {self._address} does not serve {self._name}: {message}")
        if message.startswith(f"{REQUEST_TENSOR} is not valid UTF-8"):  # It took the packed request for a prompt.
            return GatewayError("unavailable", f"Triton at {self._address} runs an earlier Trireme. Upgrade that one.")
        return GatewayError("overloaded" if message.startswith(callers.OVERLOADED) else _ERROR_KINDS[code], message)


async def _one_request(**arguments: Any) -> AsyncIterator[dict[str, Any]]:
    """The form in which tritonclient takes a stream's requests."""
    yield arguments


async def _wait_for_close(stream: AsyncIterator[object]) -> None:
    """Lets Triton close a finished stream itself. Otherwise it would count the request as cancelled."""
    with suppress(TimeoutError, grpc.RpcError):
        async with asyncio.timeout(1):
            async for _ in stream:
                pass


def _read_response(result: InferResult) -> PackedResponse | None:
    """None for a response that has no outputs."""
    contents = result.get_response().raw_output_contents
    # A string comes after four bytes that hold its length. InferResult.as_numpy() would take far longer.
    return _RESPONSE_DECODER.decode(contents[0][4:]) if contents else None

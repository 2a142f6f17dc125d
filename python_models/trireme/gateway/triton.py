"""The gateway's connection to Triton: an asyncio gRPC client of the ensemble."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import grpc
import msgspec
from tritonclient.grpc.aio import InferenceServerClient, InferRequestedOutput, InferResult

from trireme.backend.gateway_wire import REQUEST_TENSOR, RESPONSE_TENSOR, Detokenized, PackedRequest, PackedResponse
from trireme.client import input_tensor
from trireme.config import callers
from trireme.config.callers import AdapterUpdate, Caller, ErrorCode, Status
from trireme.config.errors import RequestError
from trireme.config.request import SamplingParams
from trireme.gateway.arrivals import Arrivals
from trireme.gateway.bundles import Bundles
from trireme.gateway.errors import GatewayError, Kind
from trireme.gateway.status import StatusWatch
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
_ALONE_POLL_SECONDS = 0.25
_CUT_SHORT = "the answer was cut short"
_BUNDLE_DECODER = msgspec.msgpack.Decoder(list[PackedResponse])
_Reply = TypeVar("_Reply")
_TritonRequest = dict[str, Any]  # The form in which tritonclient takes a stream's requests.


@dataclass(frozen=True)
class Origin:
    """What Triton is told of the HTTP request that a generation belongs to."""

    request_id: str = ""
    trace_headers: Mapping[str, str] = field(default_factory=dict)


def connect(address: str) -> InferenceServerClient:
    return InferenceServerClient(address, channel_args=_CHANNEL_OPTIONS)


class Call:
    """A generation, on a gRPC stream of its own.

    A request with a bundle key may carry others' text. So its stream is read to the end, even if its client leaves.
    """

    def __init__(
        self,
        client: "EnsembleClient",
        request: PackedRequest,
        origin: Origin,
        on_response: Callable[[PackedResponse], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._client = client
        self._on_response = on_response
        self._on_error = on_error
        self._bundle_key = request.bundle_key
        self._number = request.number = client.bundles.add(self._receive, self._fail, request.bundle_key)
        self._is_over = False  # The caller has had its last response or an error, or has left.
        self._id = ""  # `llm`'s for it, which comes with the stream's first message.
        # The id of the request if it must be cancelled, else "". Until then the stream stays open for writing.
        self._to_cancel: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._stream = client.open_stream(self._requests(request, origin.request_id), origin.trace_headers)

    def cancel(self) -> None:
        """Does nothing once the request has ended.

        Cancelling a gRPC stream drops its unread messages, and a bundle among them holds other requests' text. So a
        request that shares bundles is cancelled by a further request on its stream.
        """
        if not self._end():
            return
        if self._bundle_key:
            self._ask_to_cancel()
        else:
            self._stream.cancel()

    async def read(self) -> None:
        try:
            async for result, failure in self._stream:
                if failure is None:
                    self._on_bundle(_read_bundle(result))
                elif self._is_over and self._id:  # Triton refuses the request to cancel while it unloads the model.
                    self._client.bundles.retire(self._bundle_key)
                    self._cancel_once_alone()
                else:
                    self._fail(self._client.translate_error(failure.message()))
                    self._stop_writing()
            if not self._is_over:
                self._fail(self._client.translate_error(_CUT_SHORT))
        except grpc.RpcError as error:
            self._on_broken(self._client.translate_error(error.details()))
        except Exception as error:
            self._fail(error)
        finally:
            self._stop_writing()
            self._stream.cancel()

    async def _requests(self, request: PackedRequest, request_id: str) -> AsyncIterator[_TritonRequest]:
        yield self._client.triton_request(request, "gateway") | {"request_id": request_id}
        if self._bundle_key and (id := await self._to_cancel):
            yield self._client.triton_request(PackedRequest({}, cancels=id), "cancel")

    def _on_bundle(self, bundle: list[PackedResponse]) -> None:
        if not (bundle and bundle[0].opened):
            return self._client.bundles.receive(bundle)
        self._id = bundle[0].opened
        if self._is_over:
            self._ask_to_cancel()

    def _on_broken(self, error: GatewayError) -> None:
        """The detokenizer may go on sending bundles on this stream for a while."""
        self._fail(error)
        self._client.bundles.retire(self._bundle_key)
        if self._id:
            self._client.bundles.fail_all(self._bundle_key, error)

    def _receive(self, response: PackedResponse) -> None:
        if self._is_over:
            return
        if response.index == 0:
            self._client.watch.note_alive()
        if response.new_tokens:
            self._on_response(response)
        if response.error:
            self._on_error(self._client.translate_error(response.error))
        if response.is_last:
            self._end()
            self._stop_writing()

    def _fail(self, error: Exception) -> None:
        if not self._is_over:
            self._on_error(error)
            self._end()
            self._ask_to_cancel()  # The engine may still have it.

    def _end(self) -> bool:
        """Returns False if it was over already."""
        was_live = not self._is_over
        self._is_over = True
        self._client.bundles.remove(self._number)
        return was_live

    def _ask_to_cancel(self) -> None:
        """Does nothing until the request's id has come."""
        if self._id and not self._to_cancel.done():
            self._to_cancel.set_result(self._id)

    def _cancel_once_alone(self) -> None:
        if self._client.bundles.is_in_use(self._bundle_key):
            asyncio.get_running_loop().call_later(_ALONE_POLL_SECONDS, self._cancel_once_alone)
        else:
            self._stream.cancel()

    def _stop_writing(self) -> None:
        """Triton closes the stream once it has answered all that was written."""
        if not self._to_cancel.done():
            self._to_cancel.set_result("")


class EnsembleClient:
    """Carries any number of requests at once. Every failure of Triton's becomes a GatewayError."""

    def __init__(self, address: str, name: str) -> None:
        self.bundles = Bundles()
        self.watch = StatusWatch(partial(self._query, PackedRequest({}), "status", Status))
        self._address = address
        self._name = name
        self._triton = connect(address)
        self._readers: set[asyncio.Task[None]] = set()  # The event loop does not keep a task alive.

    async def close(self) -> None:
        if self._readers:  # Lets Triton close finished streams itself. Otherwise it would count them as cancelled.
            await asyncio.wait(self._readers, timeout=1)
        await self._triton.close()

    async def generate(self, params: SamplingParams, with_ids: bool = False) -> AsyncGenerator[PackedResponse, None]:
        """Yields the responses to one request. Closing the generator early cancels the request."""
        arrivals = Arrivals()
        call = self.start(params, with_ids, Origin(), partial(arrivals.put, 0), arrivals.fail)
        try:
            while True:
                _, response = await arrivals.get()
                yield response
                if response.finish_reason:
                    return
        finally:
            call.cancel()

    def start(
        self,
        params: SamplingParams,
        with_ids: bool,
        origin: Origin,
        on_response: Callable[[PackedResponse], None],
        on_error: Callable[[Exception], None],
    ) -> Call:
        """Starts a request. Its responses are passed on in order, up to one with a finish reason or else an error."""
        request = PackedRequest(_checked_fields(params), with_ids, self.bundles.key if params.stream else "")
        call = Call(self, request, origin, on_response, on_error)
        reader = asyncio.create_task(call.read())
        self._readers.add(reader)
        reader.add_done_callback(self._readers.discard)
        return call

    async def tokenize(self, params: SamplingParams) -> PromptSpans:
        return await self._query(PackedRequest(_checked_fields(params)), "tokens", PromptSpans)

    async def detokenize(self, ids: Sequence[int]) -> Detokenized:
        fields = _checked_fields(SamplingParams(input_ids=tuple(ids)))
        return await self._query(PackedRequest(fields), "text", Detokenized)

    async def status(self) -> Status:
        return await self.watch.fresh()

    async def cached_status(self) -> Status:
        return await self.watch.recent()

    async def update_adapters(self, update: AdapterUpdate) -> None:
        self.watch.last = await self._query(PackedRequest({}, adapter_update=update), "adapters", Status)

    async def _query(self, request: PackedRequest, caller: Caller, reply: type[_Reply]) -> _Reply:
        stream = self.open_stream(_only(self.triton_request(request, caller)))
        try:
            # Read to its end, or Triton would count the request as cancelled.
            messages = [message async for message in stream]
        except grpc.RpcError as error:
            raise self.translate_error(error.details()) from None
        finally:
            stream.cancel()
        for result, failure in messages:
            if failure is not None:
                raise self.translate_error(failure.message())
            if bundle := _read_bundle(result):
                return msgspec.json.decode(bundle[0].text, type=reply)
        raise self.translate_error(_CUT_SHORT)

    # For a Call.

    def open_stream(self, requests: AsyncIterator[_TritonRequest], headers: Mapping[str, str] | None = None) -> Any:
        return self._triton.stream_infer(requests, headers=headers or None)

    def triton_request(self, request: PackedRequest, caller: Caller) -> _TritonRequest:
        inputs = [input_tensor(REQUEST_TENSOR, msgspec.msgpack.encode(request))]
        parameters = {callers.PARAMETER: caller}
        return {"model_name": self._name, "inputs": inputs, "outputs": _OUTPUTS, "parameters": parameters}

    def translate_error(self, text: str) -> GatewayError:
        message, code = callers.split_code(text)
        if code is None:  # The error is Triton's or gRPC's own, so our models were not reached.
            self.watch.doubt()
            return GatewayError("unavailable", f"Triton at {self._address} does not serve {self._name}: {message}")
        self.watch.note_alive()
        if message.startswith(f"{REQUEST_TENSOR} is not valid UTF-8"):  # It took the packed request for a prompt.
            return GatewayError("unavailable", f"Triton at {self._address} runs an earlier Trireme. Upgrade that one.")
        return GatewayError("overloaded" if message.startswith(callers.OVERLOADED) else _ERROR_KINDS[code], message)


def _checked_fields(params: SamplingParams) -> dict[str, Any]:
    """Those that differ from their defaults. They are checked here, as not every wrong value can be encoded."""
    try:
        return SamplingParams.parse(params.changed()).changed()
    except RequestError as error:
        raise GatewayError("validation", str(error)) from None


async def _only(request: _TritonRequest) -> AsyncIterator[_TritonRequest]:
    yield request


def _read_bundle(result: InferResult) -> list[PackedResponse]:
    """Empty for a response that has no outputs."""
    contents = result.get_response().raw_output_contents
    # A string comes after four bytes that hold its length. InferResult.as_numpy() would take far longer.
    return _BUNDLE_DECODER.decode(contents[0][4:]) if contents else []

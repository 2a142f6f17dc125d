"""The ensemble's first step, `tokenizer`: validates a request, applies the chat template and encodes the prompt."""

from __future__ import annotations  # Triton adds its classes to pb_utils only after it has imported this module.

import threading
import time
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, get_args

import msgspec
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from trireme.backend import link
from trireme.backend.gateway_wire import REQUEST_TENSOR, Detokenized, PackedRequest, has_images
from trireme.backend.request_log import MOST_ID_CHARACTERS, RequestRecord, prompt_excerpt
from trireme.backend.startup import InitializeArgs, model_options, starting
from trireme.backend.tensors import (
    FINAL,
    ResponseSender,
    bytes_response,
    error_response,
    request_id,
    request_parameters,
    send,
    size_in_bytes,
)
from trireme.backend.vocabulary import vocabulary_of
from trireme.backend.wire import ChangeAdapters, Reply, StatusQuery, Tokenized, ToLlm
from trireme.config import callers
from trireme.config.errors import RequestError
from trireme.config.limits import PROMPT_BYTES, PROMPT_IDS
from trireme.config.request import INPUTS, Request, SamplingParams, tensor_of
from trireme.config.sampling_defaults import SamplingDefaults
from trireme.preflight.setup import prepare
from trireme.text.lanes import Lane, Lanes
from trireme.text.token_bytes import spelling_of

_SMALL_BYTES = 16 << 10
_QUICK_MESSAGES = 128  # Many templates go through all messages for each one.
_QUICK_SECONDS = 0.002
_GRAMMAR_FIELDS = {"guided_decoding_guide", "tools"}
_PACKED_DECODER = msgspec.msgpack.Decoder(PackedRequest)


class _RawRequest:
    """A request as Triton delivered it, not yet validated."""

    def __init__(self, request: pb_utils.InferenceRequest) -> None:
        self.arrived = time.monotonic()
        self.id = request_id(request)[:MOST_ID_CHARACTERS]
        self._parameters = request_parameters(request)
        self._arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        self.caller: callers.Caller = self._parameters.pop(callers.PARAMETER, "")
        self.group = self.id if self.caller == "gateway" else ""  # The choices of one HTTP request share its id.

    @property
    def is_quick(self) -> bool:
        """Whether it is small, and has no image, no grammar to translate and no long chat."""
        if self.lane != "small":
            return False
        try:
            fields = self.unpacked.fields
        except RequestError:  # validate() meets it again.
            return True
        return not fields.keys() & _GRAMMAR_FIELDS and str(fields.get("messages")).count("{") <= _QUICK_MESSAGES

    @cached_property
    def lane(self) -> Lane:
        """However small its file, an image may take long to decode. Finding one must not decode the request."""
        if "images" in self._arrays or self._has_packed_images() or self._has_data_urls():
            return "images"
        return "large" if sum(map(size_in_bytes, self._arrays.values())) > _SMALL_BYTES else "small"

    def _has_packed_images(self) -> bool:
        packed = self._arrays.get(REQUEST_TENSOR)
        return self._is_from_gateway and packed is not None and any(map(has_images, packed.ravel()))

    def _has_data_urls(self) -> bool:
        return "messages" in self._arrays and any(b";base64," in text for text in self._arrays["messages"].ravel())

    @cached_property
    def unpacked(self) -> PackedRequest:
        """Its fields, which the gateway packs into one tensor, and other clients send as one tensor each."""
        if self.caller not in get_args(callers.Caller):
            raise RequestError(f"Unknown field {callers.PARAMETER}.")
        values = {name: _field_value(name, array) for name, array in self._arrays.items()}
        if not self._is_from_gateway:
            return PackedRequest(values)
        try:
            return _PACKED_DECODER.decode(values.get(REQUEST_TENSOR, b""))
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise RequestError("The gateway and Triton must run the same version of Trireme.") from None

    def validate(self, defaults: SamplingDefaults) -> SamplingParams:
        for name in self._parameters.keys() & INPUTS.keys():
            raise RequestError(f"{name} was sent as a request parameter. Send it as an input tensor.")
        # Any other parameter is a misspelt field, which parse() refuses with a suggestion.
        values = self._parameters | self.unpacked.fields
        if self.caller == "unary":
            values["stream"] = False
        # The gateway has applied the defaults, as only it knows which fields its client set.
        return SamplingParams.parse(values if self._is_from_gateway else defaults.fill(values))

    @property
    def _is_from_gateway(self) -> bool:
        return self.caller not in callers.PUBLIC_CALLERS


@dataclass
class _LastPrompt:
    """The samples of a prompt differ only in their seeds, so it is tokenized once."""

    params: SamplingParams | None = None  # Without the seed.
    outcome: Request | str = ""  # Or why it was refused.


class TritonPythonModel:
    def initialize(self, args: InitializeArgs) -> None:
        with starting(args):
            setup = prepare(model_options(args))
            self._tokenizer = setup.tokenizer()
            self._vocabulary = vocabulary_of(self._tokenizer)
            self._image_layouts = setup.image_layouts
            if self._tokenizer.images:
                self._image_layouts.start()
            self._options = setup.options
            self._limits = setup.limits
            self._defaults = setup.sampling_defaults
        self._lanes = Lanes(_LastPrompt)
        self._slow_group = ""  # The latest whose request looked quick, and was not.
        self._capacity = setup.max_concurrent_requests
        self._queue_slots = threading.Semaphore(self._capacity)  # Bounds the requests that wait for a thread.

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse | None]:
        return [self._dispatch(request) for request in requests]

    def finalize(self) -> None:
        self._lanes.close()
        self._image_layouts.close()

    def _dispatch(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse | None:
        """Answers a quick request at once. A slow one goes to a thread, so that others can overtake it."""
        raw = _RawRequest(request)
        if raw.is_quick and not (raw.group and raw.group == self._slow_group):
            response = self._response(raw, None)
            if raw.group and time.monotonic() - raw.arrived > _QUICK_SECONDS:
                self._slow_group = raw.group
            return response
        if not self._queue_slots.acquire(blocking=False):
            return self._refuse(raw, callers.overloaded(self._capacity), "UNAVAILABLE")
        task = partial(self._respond_from_thread, raw, request.get_response_sender())
        self._lanes.submit(task, raw.lane, raw.group)
        return None

    def _respond_from_thread(self, raw: _RawRequest, sender: ResponseSender, last: _LastPrompt) -> None:
        response = self._response(raw, last)
        self._queue_slots.release()
        send(sender, response, FINAL, raw.caller)

    def _response(self, raw: _RawRequest, last: _LastPrompt | None) -> pb_utils.InferenceResponse:
        try:
            return bytes_response("request", msgspec.msgpack.encode(self._message_for_llm(raw, last)))
        except RequestError as error:
            return self._refuse(raw, str(error), "INVALID_ARG")
        except BaseException as error:  # A Rust panic is no Exception. In a thread, it would leave the client waiting.
            return self._refuse(raw, f"The tokenizer failed: {type(error).__name__}: {error}", "INTERNAL")

    def _refuse(self, raw: _RawRequest, message: str, code: callers.ErrorCode) -> pb_utils.InferenceResponse:
        if raw.caller in callers.PUBLIC_CALLERS and not self._options.disable_log_requests:
            RequestRecord(raw.id, "triton", model=self._options.model_id, failure=code).write()
        return error_response(message, code, raw.caller)

    def _message_for_llm(self, raw: _RawRequest, last: _LastPrompt | None) -> ToLlm:
        params = raw.validate(self._defaults)
        packed = raw.unpacked
        if raw.caller == "cancel":
            link.cancel(packed.cancels)  # The ensemble's next step may be a reloaded `llm`, which does not have it.
            return Reply("")
        if raw.caller == "status":
            return StatusQuery()
        if raw.caller == "adapters" and packed.adapter_update:
            return ChangeAdapters(packed.adapter_update)
        if raw.caller == "tokens":
            spans = self._tokenizer.spans(params, with_offsets=params.return_token_details)
            return Reply(msgspec.json.encode(spans).decode())
        if raw.caller == "text":
            return Reply(msgspec.json.encode(self._detokenize(params.input_ids or ())).decode())
        request = self._tokenize_once(params, last) if last else self._tokenizer.tokenize(params, self._limits)
        request.check(replace(self._limits, adapters=(params.adapter_id,)))  # Only `llm` knows the present ones.
        return Tokenized(
            request,
            raw.caller,
            validation_seconds=time.monotonic() - raw.arrived,
            with_ids=packed.with_ids,
            bundle_key=packed.bundle_key,
            number=packed.number,
            request_id=raw.id,
            logged_prompt=prompt_excerpt(params, self._options.max_log_len or 0),
            vocabulary=self._vocabulary,
        )

    def _tokenize_once(self, params: SamplingParams, last: _LastPrompt) -> Request:
        unseeded = replace(params, seed=None)
        if unseeded != last.params:
            try:
                last.outcome = self._tokenizer.tokenize(unseeded, self._limits)
            except RequestError as error:
                last.outcome = str(error)
            last.params = unseeded
        if isinstance(last.outcome, str):
            raise RequestError(last.outcome)
        return replace(last.outcome, params=replace(last.outcome.params, seed=params.seed))

    def _detokenize(self, ids: tuple[int, ...]) -> Detokenized:
        size = max(self._limits.vocab_size, self._tokenizer.size)
        if ids and max(ids) >= size:
            raise RequestError(f"input_ids holds token {max(ids)}, and the model's ids run from 0 to {size - 1}.")
        spelled = {id: spelling_of(self._tokenizer, id) for id in set(ids)}
        spellings = [spelled[id] for id in ids]
        if sum(map(len, spellings)) > PROMPT_BYTES:
            raise RequestError(f"input_ids may spell {PROMPT_BYTES} characters, and these make more. Send fewer.")
        return Detokenized(self._tokenizer.decode(ids), spellings)


def _field_value(name: str, array: NDArray[Any]) -> Any:
    """The Python value of an input tensor, whose shape is [1, 1] for a scalar and [1, n] for a list."""
    if len(array) != 1:
        raise RequestError(f"{name} has the shape {list(array.shape)}. Send one request at a time, with a leading 1.")
    if array.size > PROMPT_IDS:
        raise RequestError(f"{name} has {array.size} values, and no input may hold more than {PROMPT_IDS}. Shorten it.")
    values = array.ravel().tolist()
    return values if tensor_of(INPUTS[name]).many else values[0]

"""The `tokenizer` model: validates a request, applies the chat template and encodes."""

from typing import Any

import msgspec

from trireme.backend.common import (
    UNARY_PARAMETER,
    bytes_response,
    error_response,
    options_of,
    request_parameters,
    starting,
)
from trireme.backend.wire import Tokenized
from trireme.engine.setup import prepare
from trireme.errors import RequestError
from trireme.request import INPUTS, Fields, tensor_of


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with starting():
            setup = prepare(options_of(args))
            self._tokenizer = setup.tokenizer()
            self._limits = setup.limits

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        parameters = request_parameters(request)
        unary = bool(parameters.pop(UNARY_PARAMETER, False))
        try:
            for name in parameters.keys() & INPUTS.keys():
                raise RequestError(f"{name} was sent as a request parameter. Send it as an input tensor.")
            values = parameters | {tensor.name(): _value(tensor) for tensor in request.inputs()}
            tokenized = self._tokenizer.tokenize(
                Fields.parse(values | ({"stream": False} if unary else {})), self._limits
            )
            tokenized.check(self._limits)
        except RequestError as error:
            return error_response(str(error), "INVALID_ARG", for_unary=unary)
        return bytes_response("request", msgspec.msgpack.encode(Tokenized(tokenized, unary)))


def _value(tensor: Any) -> Any:
    values = tensor.as_numpy().ravel().tolist()
    return values if tensor_of(INPUTS[tensor.name()]).many else values[0]

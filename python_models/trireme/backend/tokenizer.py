"""The `tokenizer` model: validates a request, applies the chat template and encodes."""

import json
from typing import Any

import msgspec

from trireme.backend.common import UNARY_PARAMETER, bytes_response, error_response, setup_of, starting
from trireme.backend.wire import Tokenized
from trireme.errors import RequestError
from trireme.request import INPUTS, Fields, tensor_of
from trireme.text.tokenizer import Tokenizer


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with starting():
            setup = setup_of(args)
            self._tokenizer = Tokenizer(setup.tokenizer)
            self._limits = setup.limits

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        # /generate turns a JSON key that is no input into a parameter, so a typo shows up there.
        parameters = json.loads(request.parameters() or "{}")
        unary = bool(parameters.pop(UNARY_PARAMETER, False))
        try:
            for name in parameters.keys() & INPUTS.keys():
                raise RequestError(f"{name} was sent as a request parameter. Send it as an input tensor.")
            values = parameters | {tensor.name(): _value(tensor) for tensor in request.inputs()}
            tokenized = self._tokenizer.tokenize(Fields.parse(values | ({"stream": False} if unary else {})))
            tokenized.check(self._limits)
        except RequestError as error:
            return error_response(str(error), "INVALID_ARG", for_unary=unary)
        return bytes_response("request", msgspec.msgpack.encode(Tokenized(tokenized, unary)))


def _value(tensor: Any) -> Any:
    values = tensor.as_numpy().ravel().tolist()
    return values if tensor_of(INPUTS[tensor.name()]).many else values[0]

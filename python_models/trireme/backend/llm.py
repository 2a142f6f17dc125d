"""The decoupled `llm` model: a thin front for the engine, which runs in processes of its own."""

from typing import Any

import msgspec

from trireme.backend.common import FINAL, error_response, input_bytes, options_of, starting
from trireme.backend.metrics import Metrics
from trireme.backend.relay import Relay
from trireme.backend.wire import Tokenized
from trireme.engine.check import fetch
from trireme.engine.supervisor import Supervisor
from trireme.errors import RequestError
from trireme.request import Fields


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with starting():
            setup = fetch(options_of(args))
            engine = Supervisor(setup)
        self._relay = Relay(engine, Metrics(args["model_name"]), setup.options.max_concurrent_requests)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                # Triton lets any client call this model, so the tokenizer's checks cannot be assumed.
                tokenized = msgspec.msgpack.decode(input_bytes(request, "request"), type=Tokenized)
                Fields.parse(vars(tokenized.request.fields))
            except (msgspec.DecodeError, RequestError, UnicodeError, RecursionError) as error:
                message = f"request is not the tokenizer's output ({error}). Call the model ensemble instead."
                sender.send(error_response(message, "INVALID_ARG"), flags=FINAL)
            else:
                self._relay.add(sender, tokenized)

    def is_ready(self) -> bool:
        return not self._relay.failure

    def finalize(self) -> None:
        self._relay.close()
        del self._relay  # Its metrics must go while Triton still listens.

"""The decoupled `llm` model: a thin front for the engine, which runs in processes of its own."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import triton_python_backend_utils as pb_utils

from trireme.backend.drain import Drain
from trireme.backend.metrics import Metrics
from trireme.backend.relay import Relay
from trireme.backend.tensors import FINAL, error_response, input_bytes, options_of, starting
from trireme.backend.wire import Question, Tokenized
from trireme.config.errors import RequestError
from trireme.config.options import DRAIN_FILE
from trireme.config.request import SamplingParams
from trireme.preflight.check import fetch
from trireme.runtime.supervisor import Supervisor

_DECODER = msgspec.msgpack.Decoder(Tokenized | Question)


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with starting(args):
            setup = fetch(options_of(args))
            engine = Supervisor(setup)
        self._name = args["model_name"]
        drain = Drain(Path(args["model_repository"], DRAIN_FILE))
        withdraw = threading.Thread(target=self._withdraw, daemon=True).start
        self._relay = Relay(engine, setup, Metrics(self._name), drain, on_failure=withdraw)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                # Triton lets any client call this model, so the tokenizer's checks cannot be assumed.
                message = _DECODER.decode(input_bytes(request, "request"))
                if isinstance(message, Tokenized):
                    SamplingParams.parse(vars(message.request.params))
            except (msgspec.DecodeError, RequestError, UnicodeError, RecursionError) as error:
                text = f"request is not the tokenizer's output ({error}). Call the model ensemble instead."
                sender.send(error_response(text, "INVALID_ARG"), flags=FINAL)
            else:
                self._relay.add(sender, message)

    def is_ready(self) -> bool:
        """Triton asks from 26.03 on."""
        return not self._relay.failure

    def finalize(self) -> None:
        self._relay.close()
        del self._relay  # Its metrics must go while Triton still listens.

    def _withdraw(self) -> None:
        """An older Triton stops calling a model ready only once it is unloaded, which needs explicit model control."""
        with suppress(pb_utils.TritonModelException):
            pb_utils.unload_model(self._name)

"""The ensemble's second step, `llm`: a decoupled model that starts the engine's processes and relays to them."""

from __future__ import annotations  # Triton adds its classes to pb_utils only after it has imported this module.

import threading
from contextlib import suppress
from pathlib import Path

import triton_python_backend_utils as pb_utils

from trireme.backend import door
from trireme.backend.relay.dispatcher import send_to_detokenizer
from trireme.backend.relay.drain import Drain
from trireme.backend.relay.loop import Relay
from trireme.backend.relay.metrics import Metrics
from trireme.backend.startup import InitializeArgs, model_options, require_one_instance, starting
from trireme.backend.tensors import FINAL, error_response, input_bytes, send
from trireme.backend.vocabulary import MIXED_BUILDS, differs, vocabulary_of
from trireme.backend.wire import Refusal, Tokenized
from trireme.config.options import DRAIN_FILE
from trireme.preflight.check import fetch
from trireme.runtime.supervisor import Supervisor


class TritonPythonModel:
    def initialize(self, args: InitializeArgs) -> None:
        with starting(args):
            require_one_instance(args)
            setup = fetch(model_options(args))
            self._vocabulary = vocabulary_of(setup.tokenizer())
            engine = Supervisor(setup)
        self._name = args["model_name"]
        drain = Drain(Path(args["model_repository"], DRAIN_FILE))
        # In a thread of its own, because unloading calls finalize(), which waits for the relay's thread.
        unloading = threading.Thread(target=self._unload, daemon=True)
        self._relay = Relay(engine, setup, Metrics(self._name), drain, on_failure=unloading.start)

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                message = door.read_for_llm(input_bytes(request, "request"))
            except door.BadMessageError as error:
                send(sender, error_response(str(error), "INVALID_ARG", error.caller), FINAL)
            else:
                if isinstance(message, Tokenized) and differs(message.vocabulary, self._vocabulary):
                    refusal = Refusal(MIXED_BUILDS, "UNAVAILABLE", message.caller)
                    send_to_detokenizer(sender, refusal, FINAL, message.caller)
                    continue
                self._relay.add(sender, message)

    def is_ready(self) -> bool:
        """Triton 26.03 and later call this for the model's readiness."""
        return not self._relay.failure

    def finalize(self) -> None:
        self._relay.close()

    def _unload(self) -> None:
        """An older Triton calls a model ready until it is unloaded. This works only under explicit model control."""
        with suppress(pb_utils.TritonModelException):
            pb_utils.unload_model(self._name)

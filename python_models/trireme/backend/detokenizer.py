"""The ensemble's last step, `detokenizer`: turns each request's tokens into text, and notices clients that have left.

Triton brings it only a request's Open and its heartbeats. The instance that gets the Open keeps that response sender,
and a Responder then gets the tokens from `llm` directly. So the model may have several instances.
"""

from __future__ import annotations  # Triton adds its classes to pb_utils only after it has imported this module.

import triton_python_backend_utils as pb_utils

from trireme.backend import door
from trireme.backend.gateway_wire import PackedResponse
from trireme.backend.link import cancel, connect, listener_of
from trireme.backend.outputs import PublicOutputs, bundle_response, free_cached_tensors, heartbeat_response
from trireme.backend.responder import LLM_STOPPED, Responder
from trireme.backend.startup import InitializeArgs, declared_outputs, model_options, starting
from trireme.backend.tensors import FINAL, ResponseSender, error_response, input_bytes, send
from trireme.backend.vocabulary import MIXED_BUILDS, differs, vocabulary_of
from trireme.backend.wire import Heartbeat, Open, Refusal, Reply
from trireme.preflight.setup import prepare


class TritonPythonModel:
    def initialize(self, args: InitializeArgs) -> None:
        with starting(args):
            options = model_options(args)
            setup = prepare(options)
            self._tokenizer = setup.tokenizer()
        self._limits = setup.limits
        self._vocabulary = vocabulary_of(self._tokenizer)
        self._outputs = PublicOutputs(declared_outputs(args), options.flat_text_output)
        self._responders: dict[str, Responder] = {}  # By listener. There are two while `llm` is being reloaded.

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                message = door.read_for_detokenizer(input_bytes(request, "progress"), self._limits)
            except door.BadMessageError as error:
                send(sender, error_response(str(error), "INVALID_ARG", error.caller), FINAL)
                continue
            match message:
                case Open():
                    self._open(sender, message, request.is_cancelled())
                case Heartbeat():
                    self._heartbeat(sender, message, request.is_cancelled())
                case Refusal():
                    send(sender, error_response(message.error, message.error_code, message.caller), FINAL)
                case Reply():
                    send(sender, bundle_response([PackedResponse(text=message.text)]), FINAL, "status")

    def finalize(self) -> None:
        for responder in self._responders.values():
            responder.close()
        self._responders.clear()
        free_cached_tensors()

    def _open(self, sender: ResponseSender, message: Open, is_cancelled: bool) -> None:
        if differs(message.start.vocabulary, self._vocabulary):
            cancel(message.id)
            send(sender, error_response(MIXED_BUILDS, "UNAVAILABLE", message.start.caller), FINAL)
        elif responder := self._responder_for(message.id):
            responder.open(sender, message, is_cancelled)
        else:
            send(sender, error_response(LLM_STOPPED, "UNAVAILABLE", message.start.caller), FINAL)

    def _heartbeat(self, sender: ResponseSender, message: Heartbeat, is_cancelled: bool) -> None:
        # Only ensemble_unary can see that its client has left. So it gets the heartbeats.
        response = heartbeat_response(message.id) if message.caller == "unary" else None
        send(sender, response, FINAL, message.caller, may_be_large=False)
        if responder := self._responder_for(message.id):
            responder.acknowledge(message.id, cancel=is_cancelled)

    def _responder_for(self, id: str) -> Responder | None:
        """None if the `llm` that made this id has stopped."""
        listener = listener_of(id)
        self._responders = {name: each for name, each in self._responders.items() if each.is_running}
        if listener not in self._responders and (link := connect(listener)):
            self._responders[listener] = Responder(link, self._tokenizer, self._outputs)
        return self._responders.get(listener)

"""The ensemble's last step, `detokenizer`: turns each request's tokens into text, and notices clients that have left.

Each Progress from `llm` arrives here as a Triton request of its own. State is kept between them, so they must come in
order: the model has one instance and no dynamic batching. It is decoupled so that it can answer a heartbeat with
nothing.
"""

from __future__ import annotations  # Triton adds its classes to pb_utils only after it has imported this module.

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import msgspec
import triton_python_backend_utils as pb_utils

from trireme.backend.cancel import cancel
from trireme.backend.outputs import PublicOutputs, free_cached_tensors, gateway_response, text_response
from trireme.backend.startup import InitializeArgs, declared_outputs, model_options, starting
from trireme.backend.tensors import FINAL, ResponseSender, error_response, input_bytes, send
from trireme.backend.wire import Progress, Tokenized
from trireme.preflight.setup import prepare
from trireme.text.answer import Answer

_DECODER = msgspec.msgpack.Decoder(Progress)
_QUICK_TOKENS = 1024


@dataclass
class _Stream:
    """A client's request that is being answered."""

    answer: Answer
    start: Tokenized
    slow: bool  # It is detokenized in a thread, so that other streams do not wait for it.
    outputs: PublicOutputs
    cached_tokens: int = 0


class TritonPythonModel:
    def initialize(self, args: InitializeArgs) -> None:
        with starting(args):
            options = model_options(args)
            self._tokenizer = prepare(options).tokenizer()
        self._outputs = PublicOutputs(declared_outputs(args), options.flat_text_output)
        self._streams: dict[str, _Stream] = {}
        self._thread = ThreadPoolExecutor(1)  # Only one, which keeps a stream's responses in order.

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                progress = _DECODER.decode(input_bytes(request, "progress"))
                stream = self._find_stream(progress, request)
            except (ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
                sender.send(_bad_input_response(error), flags=FINAL)
                continue
            if progress.reply:
                text = progress.reply.text_output.decode(errors="replace")
                send(sender, text_response(text), FINAL, "status")
            elif stream is None:
                send(sender, None, FINAL)
            elif stream.slow:
                self._thread.submit(_respond, sender, stream, progress)
            else:
                _respond(sender, stream, progress)

    def finalize(self) -> None:
        self._thread.shutdown()
        free_cached_tensors()

    def _find_stream(self, progress: Progress, request: pb_utils.InferenceRequest) -> _Stream | None:
        """Opens, finds or closes the stream that a message belongs to. None if its client has left."""
        if start := progress.start:
            answer = Answer(self._tokenizer, start.request)
            self._streams[progress.id] = _Stream(answer, start, _is_slow(start), self._outputs)
        if progress.is_last:
            return self._streams.pop(progress.id, None)
        if progress.id not in self._streams or request.is_cancelled():
            self._streams.pop(progress.id, None)
            cancel(progress.id)
            return None
        return self._streams[progress.id]


def _is_slow(start: Tokenized) -> bool:
    """Whether one response may have to describe many tokens, alternatives included."""
    params = start.request.params
    tokens = 0
    if params.return_prompt_log_probs or not params.exclude_input_in_output or start.with_ids:
        tokens += len(start.request.prompt)
    if not params.stream:
        if params.max_tokens is None:
            return True
        tokens += params.max_tokens
    return tokens * (1 + params.top_logprobs) > _QUICK_TOKENS


def _respond(sender: ResponseSender, stream: _Stream, progress: Progress) -> None:
    caller = stream.start.caller
    try:
        responses = _responses(stream, progress)
    except (ValueError, OverflowError, IndexError) as error:
        responses = [_bad_input_response(error)]
    except BaseException as error:  # A Rust panic is no Exception. In a thread, it would leave the client waiting.
        responses = [error_response(f"The detokenizer failed: {type(error).__name__}: {error}", "INTERNAL", caller)]
    last = responses.pop() if responses else None
    sent = all(send(sender, response, caller=caller) for response in responses)
    sent = sent and send(sender, last, FINAL, caller, may_be_large=stream.slow)
    failed = not sent or (last is not None and last.has_error())
    if failed and not progress.is_last:  # Triton would not tell `llm`, which would go on generating.
        cancel(progress.id)


def _responses(stream: _Stream, progress: Progress) -> list[pb_utils.InferenceResponse]:
    """What the client gets for one message: any new text, and then any error."""
    start = stream.start
    responses = []
    # A request that is not streamed gets exactly one response, so it gets no partial text before an error.
    if progress.tokens and (start.request.params.stream or not progress.error):
        delta = stream.answer.extend(
            progress.tokens, progress.prompt_logprobs, progress.finish_reason or progress.error
        )
        if start.caller == "gateway":
            responses.append(gateway_response(delta, start, progress))
        else:
            stream.cached_tokens += progress.cached_tokens
            responses.append(stream.outputs.response(delta, start, progress.finish_reason, stream.cached_tokens))
    elif start.caller == "unary" and not progress.is_last:
        # Only ensemble_unary can see that its client has left. So it gets the heartbeats, with the id to cancel.
        responses.append(text_response(progress.id))
    if progress.error:
        responses.append(error_response(progress.error, progress.error_code, start.caller))
    return responses


def _bad_input_response(error: Exception) -> pb_utils.InferenceResponse:
    return error_response(f"progress is not llm's output ({error}). Call the model ensemble instead.", "INVALID_ARG")

"""Offline inference: the engine as a Python class, without Triton."""

import json
import os
import threading
import uuid
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from trireme.config.errors import EngineError, RequestError
from trireme.config.options import DEFAULT_MODEL, ModelOptions
from trireme.config.request import Request, SamplingParams
from trireme.engine.messages import Update
from trireme.preflight.check import fetch
from trireme.runtime.supervisor import Supervisor
from trireme.text.answer import Answer
from trireme.text.parsers.openai_form import as_openai_call
from trireme.text.parsers.parts import join

Prompt = str | Sequence[int] | Sequence[dict[str, Any]]  # Text, token ids, or a chat's messages.
_JSON_FIELDS = ("tools", "chat_template_kwargs", "logit_bias")


@dataclass(frozen=True)
class Generation:
    """The answer to one prompt."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: str  # "length", "eos_token" or "stop_sequence".
    token_details: dict[str, Any] | None  # Triton's `token_details` output, decoded. None unless asked for.
    reasoning: str = ""  # With parse_response.
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # With parse_response, in OpenAI's form.
    stop_string: str | None = None  # The one that ended the answer.
    cum_logprob: float = 0.0  # The sum of `logprobs`.
    reasoning_tokens: int = 0
    # Those of the prompt that came from the prefix cache. Answers that differ only in this are equal.
    cached_tokens: int = field(default=0, compare=False)


class LLM:
    """A loaded model. Keywords are the model flags. The engine runs in child processes, which live until close()."""

    def __init__(self, model_id: str | os.PathLike[str] = DEFAULT_MODEL, **flags: Any) -> None:
        setup = fetch(ModelOptions.parse({"model_id": model_id, **flags}), refresh=True)
        self._tokenizer = setup.tokenizer()
        self._limits = setup.limits
        self._defaults = setup.sampling_defaults
        self._engine = Supervisor(setup)
        self._close = weakref.finalize(self, self._engine.close)
        self._lock = threading.Lock()  # The supervisor is not thread-safe.

    def generate(self, prompts: str | Sequence[Prompt], **fields: Any) -> list[Generation]:
        """Answers a batch of prompts: strings, lists of ids, or chats. Keywords are the request fields."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        if not isinstance(prompts, Iterable):
            raise RequestError("prompts must be a string or a list of prompts.")
        requests = {uuid.uuid4().hex: self._request(prompt, fields) for prompt in prompts}
        with self._lock:
            if not self._close.alive:
                raise EngineError("This LLM is closed. Make a new one.")
            updates = self._run(requests)
        return [self._generation(request, updates[id]) for id, request in requests.items()]

    def close(self) -> None:
        """Ends the engine's processes, after any generate() that another thread has begun."""
        with self._lock:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request(self, prompt: Prompt, fields: dict[str, Any]) -> Request:
        values = {"return_log_probs": True, **fields, **_prompt_field(prompt)}
        for name in _JSON_FIELDS:
            if isinstance(values.get(name), list | dict):
                values[name] = _as_json(name, values[name])
        params = SamplingParams.parse(self._defaults.fill(values))
        return self._engine.admit(self._tokenizer.tokenize(params, self._limits))

    def _run(self, requests: dict[str, Request]) -> dict[str, list[Update]]:
        """Collects each request's updates until all have finished. An error or an interrupt aborts the rest."""
        updates: dict[str, list[Update]] = {id: [] for id in requests}
        unfinished = set(requests)
        try:
            for id, request in requests.items():
                self._engine.submit(id, request)
            while unfinished:
                for update in self._engine.poll():
                    if update.error:
                        raise (RequestError if update.mistake else EngineError)(update.error)
                    updates[update.id].append(update)
                    if update.finish_reason:
                        unfinished.remove(update.id)
        finally:
            for id in unfinished:
                self._engine.abort(id)
        return updates

    def _generation(self, request: Request, updates: list[Update]) -> Generation:
        tokens = [update.token for update in updates if update.token]
        answer = Answer(self._tokenizer, request).extend(tokens, updates[0].prompt_logprobs, updates[-1].finish_reason)
        message = join(answer.parts)
        return Generation(
            text=answer.text,
            token_ids=answer.token_ids,
            logprobs=answer.logprobs,
            finish_reason=updates[-1].finish_reason,
            token_details=answer.details.to_dict() if answer.details else None,
            reasoning=message.reasoning,
            tool_calls=list(map(as_openai_call, message.calls)),
            stop_string=answer.stop_string,
            cum_logprob=answer.cum_logprob,
            reasoning_tokens=answer.reasoning_tokens,
            cached_tokens=updates[0].cached_tokens,
        )


def _as_json(name: str, value: object) -> str:
    try:
        return json.dumps(value)
    except (TypeError, ValueError) as error:
        raise RequestError(f"{name} must hold only what JSON can: {error}.") from None


def _prompt_field(prompt: Prompt) -> dict[str, Any]:
    """The request field that takes this kind of prompt."""
    if isinstance(prompt, str):
        return {"text_input": prompt}
    if not hasattr(prompt, "__getitem__") or isinstance(prompt, dict):  # A NumPy array is no Sequence, but will do.
        raise RequestError("Each prompt must be a string, a list of ids or a list of messages.")
    if len(prompt) and isinstance(prompt[0], dict):
        return {"messages": _as_json("messages", prompt)}
    return {"input_ids": prompt}

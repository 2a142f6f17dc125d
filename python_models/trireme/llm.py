"""Offline inference: the engine as a Python class, without Triton."""

import json
import os
import threading
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Self

from trireme.config import request as request_fields
from trireme.config.errors import RequestError
from trireme.config.options import DEFAULT_MODEL, ModelOptions
from trireme.config.request import Request
from trireme.engine.messages import Update
from trireme.preflight.check import fetch
from trireme.runtime.engine_thread import EngineThread
from trireme.runtime.supervisor import Supervisor
from trireme.text.answer import Answer
from trireme.text.images.objects import as_files, take_objects
from trireme.text.parsers.openai_form import as_openai_call
from trireme.text.parsers.parts import join

Conversation = Sequence[dict[str, Any]]  # A chat's messages.
Prompt = str | Sequence[int] | Conversation  # Text, token ids, or a chat.
Params = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None  # Request fields for all prompts, or for each.
_JSON_FIELDS = ("tools", "chat_template_kwargs", "logit_bias")


class SamplingParams(dict[str, Any]):
    """Request fields as keywords: a dict that is checked when it is made. A field left out keeps its default."""

    def __init__(self, **fields: Any) -> None:
        request_fields.SamplingParams.parse(_as_inputs(fields))
        super().__init__(fields)


@dataclass(frozen=True)
class Generation:
    """The answer to one prompt, or in a stream what is new of it."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: str  # "length", "eos_token" or "stop_sequence". In a stream, empty until the answer's last piece.
    token_details: dict[str, Any] | None  # Triton's `token_details` output, decoded. None unless asked for.
    reasoning: str = ""  # From chat(), or with parse_response.
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # Likewise, in OpenAI's form.
    stop_string: str | None = None  # The one that ended the answer.
    cum_logprob: float = 0.0  # The sum of `logprobs` over the answer so far.
    reasoning_tokens: int = 0
    # Answers that differ only in these three are equal.
    cached_tokens: int = field(default=0, compare=False)  # Those of the prompt that came from the prefix cache.
    index: int = field(default=0, compare=False)  # The prompt's place among those of the call.
    prompt_token_ids: list[int] = field(default_factory=list, compare=False, repr=False)


class LLM:
    """A loaded model. Keywords are the model flags. The engine runs in child processes, which live until close().

    Threads may share it, and the engine then batches their requests.
    """

    def __init__(self, model_id: str | os.PathLike[str] = DEFAULT_MODEL, **flags: Any) -> None:
        setup = fetch(ModelOptions.parse({"model_id": model_id, **flags}), refresh=True)
        self._tokenizer = setup.tokenizer()
        self._limits = setup.limits
        self._defaults = setup.sampling_defaults
        self._engine = EngineThread(Supervisor(setup))
        self._close = weakref.finalize(self, self._engine.close)
        self._image_layouts = setup.image_layouts
        self._generating = 0  # Calls of generate() that close() must wait for.
        self._call_ended = threading.Condition()

    def generate(
        self, prompts: str | Sequence[Prompt], sampling_params: Params = None, **fields: Any
    ) -> list[Generation]:
        """Answers a batch of prompts: strings, lists of ids, or chats.

        Keywords are request fields for all prompts. `sampling_params` overrides them, and may be a list with an entry
        for each prompt.
        """
        requests = self._requests(prompts, sampling_params, fields)
        updates: list[list[Update]] = [[] for _ in requests]
        with self._call_ended:
            self._generating += 1
        try:
            with closing(self._engine.run(requests)) as arrivals:
                for index, new in arrivals:
                    updates[index] += new
        finally:
            with self._call_ended:
                self._generating -= 1
                self._call_ended.notify_all()
        return [
            _generation(index, request, Answer(self._tokenizer, request), updates[index])
            for index, request in enumerate(requests)
        ]

    def chat(
        self, messages: Conversation | Sequence[Conversation], sampling_params: Params = None, **fields: Any
    ) -> list[Generation]:
        """Answers one conversation or a list of them, with reasoning and tool calls apart from the text.

        It takes what generate() does, `tools` and `chat_template_kwargs` among it.
        """
        return self.generate(_conversations(messages), sampling_params, **{"parse_response": True, **fields})

    def stream(
        self, prompts: str | Sequence[Prompt], sampling_params: Params = None, **fields: Any
    ) -> Generator[Generation, None, None]:
        """As generate(), but yields each answer in pieces as it grows. Closing the stream aborts what is left."""
        return self._stream(self._requests(prompts, sampling_params, fields))

    def stream_chat(
        self, messages: Conversation | Sequence[Conversation], sampling_params: Params = None, **fields: Any
    ) -> Generator[Generation, None, None]:
        """As chat(), but in pieces as from stream()."""
        return self.stream(_conversations(messages), sampling_params, **{"parse_response": True, **fields})

    def close(self) -> None:
        """Ends the engine's processes, after any generate() that another thread has begun. Open streams then fail."""
        with self._call_ended:
            self._call_ended.wait_for(lambda: not self._generating)
            self._close()
            self._image_layouts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _requests(self, prompts: str | Sequence[Prompt], params: Params, fields: dict[str, Any]) -> list[Request]:
        """Checks them all before any runs."""
        if not isinstance(prompts, Iterable):
            raise RequestError("prompts must be a string or a list of prompts.")
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        shared = {"return_log_probs": True, **_as_inputs(fields)}
        requests: list[Request] = []
        for prompt, own in zip(prompts, _for_each(params, len(prompts)), strict=True):
            try:
                given = shared | _as_inputs(own)
                values = self._defaults.fill(given | _prompt_fields(prompt, given.get("images") or []))
                request = self._tokenizer.tokenize(request_fields.SamplingParams.parse(values), self._limits)
                requests.append(self._engine.admit(request))
            except RequestError as error:
                if len(prompts) > 1:
                    error.add_note(f"This is the prompt at index {len(requests)}.")
                raise
        return requests

    def _stream(self, requests: list[Request]) -> Generator[Generation, None, None]:
        answers = [Answer(self._tokenizer, request) for request in requests]
        with closing(self._engine.run(requests)) as arrivals:
            for index, updates in arrivals:
                yield _generation(index, requests[index], answers[index], updates)


def _generation(index: int, request: Request, answer: Answer, updates: list[Update]) -> Generation:
    """What these updates add to the answer."""
    tokens = [update.token for update in updates if update.token]
    delta = answer.extend(tokens, updates[0].prompt_logprobs, updates[-1].finish_reason)
    message = join(delta.parts)
    return Generation(
        text=delta.text,
        token_ids=delta.token_ids,
        logprobs=delta.logprobs,
        finish_reason=updates[-1].finish_reason,
        token_details=delta.details.to_dict() if delta.details else None,
        reasoning=message.reasoning,
        tool_calls=list(map(as_openai_call, message.calls)),
        stop_string=delta.stop_string,
        cum_logprob=delta.cum_logprob,
        reasoning_tokens=delta.reasoning_tokens,
        cached_tokens=updates[0].cached_tokens,
        index=index,
        prompt_token_ids=request.prompt,
    )


def _conversations(messages: Any) -> list[Conversation]:
    """Takes one conversation or several."""
    is_list = isinstance(messages, Iterable) and not isinstance(messages, str | Mapping)
    items: list[Any] = list(messages) if is_list else [None]
    conversations = [items] if items and isinstance(items[0], dict) else items
    if not all(isinstance(each, list | tuple) and each and isinstance(each[0], dict) for each in conversations):
        example = '[{"role": "user", "content": "Hello"}]'
        raise RequestError(f"messages must be a conversation, such as {example}, or a list of conversations.")
    return conversations


def _for_each(params: Params, prompts: int) -> Sequence[Mapping[str, Any]]:
    if params is None or isinstance(params, Mapping):
        return [params or {}] * prompts
    if not isinstance(params, list | tuple) or not all(isinstance(each, Mapping) for each in params):
        raise RequestError("sampling_params must be a trireme.SamplingParams or a dict, or a list of them.")
    if len(params) != prompts:
        raise RequestError(f"There are {prompts} prompts and {len(params)} sampling_params. Give one, or one for each.")
    return params


def _as_inputs(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields under the names and in the forms that the ensemble's inputs have."""
    inputs = dict(fields)
    if "stop" in inputs:  # vLLM's name.
        if "stop_words" in inputs:
            raise RequestError("stop and stop_words are the same field. Give one of them.")
        inputs["stop_words"] = inputs.pop("stop")
    if inputs.get("images") is not None:
        inputs["images"] = as_files(inputs["images"])
    for name in _JSON_FIELDS:
        if isinstance(inputs.get(name), list | dict):
            inputs[name] = _as_json(name, inputs[name])
    return inputs


def _as_json(name: str, value: object) -> str:
    try:
        return json.dumps(value)
    except (TypeError, ValueError) as error:
        raise RequestError(f"{name} must hold only what JSON can: {error}.") from None


def _prompt_fields(prompt: Prompt, images: list[Any]) -> dict[str, Any]:
    """The request field that takes this kind of prompt, and for a chat all of its `images`."""
    if isinstance(prompt, str):
        return {"text_input": prompt}
    if not hasattr(prompt, "__getitem__") or isinstance(prompt, dict):  # A NumPy array is no Sequence, but will do.
        raise RequestError("Each prompt must be a string, a list of ids or a list of messages.")
    if len(prompt) and isinstance(prompt[0], dict):
        chat, images = take_objects(prompt, images)
        return {"messages": _as_json("messages", chat), "images": images}
    return {"input_ids": prompt}

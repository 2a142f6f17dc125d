"""OpenAI's /v1/chat/completions, and TGI's /chat_tokenize."""

from typing import Any, Literal

from fastapi import Response
from pydantic import AliasChoices, Field

from trireme.gateway.dialects.openai import common as openai
from trireme.gateway.dialects.tgi import generate as tgi
from trireme.gateway.errors import Refusal
from trireme.gateway.http import Body, EventStream, as_json, json_response
from trireme.gateway.service import Choice, Service, seeded
from trireme.gateway.tools import Delta, ForcedCall, FreeCalls, call_grammar
from trireme.gateway.triton import Piece


class Function(Body):
    name: str
    description: str | None = None
    parameters: dict[str, Any] = Field({}, validation_alias=AliasChoices("parameters", "arguments"))  # TGI's


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ChatRequest(openai.Sampling):
    messages: list[dict[str, Any]]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Tool] = []
    tool_choice: str | Tool = "auto"  # In TGI a string may also be a function's name.
    parallel_tool_calls: bool = True
    tool_prompt: str = ""  # TGI's
    functions: list[Any] = []

    @property
    def schemas(self) -> dict[str, dict[str, Any]]:
        """Of the functions that may be called."""
        schemas = {tool.function.name: tool.function.parameters for tool in self.tools}
        if self.tool_choice in ("none", "auto") or (self.tool_choice == "required" and schemas):
            return {} if self.tool_choice == "none" else schemas
        name = self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.function.name
        if name not in schemas:
            raise Refusal("validation", f"tool_choice is {name[:100]!r}, but tools has no such function. Add it.")
        return {name: schemas[name]}

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    def prompt(self) -> dict[str, Any]:
        if self.functions:
            raise Refusal("validation", "functions is not supported. Send them as tools.")
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools] if self.schemas else None
        messages = self.messages
        if tools and self.tool_prompt and messages:
            content, more = messages[-1].get("content") or "", f"\n---\n{self.tool_prompt}"
            content = [*content, {"text": more}] if isinstance(content, list) else f"{content}{more}"
            messages = [*messages[:-1], messages[-1] | {"content": content}]
        return {"messages": as_json(messages), "tools": tools and as_json(tools)}


class _Message:
    """Turns one choice's text into deltas."""

    def __init__(self, request: ChatRequest) -> None:
        free = FreeCalls(request.schemas, request.parallel_tool_calls) if request.schemas else None
        self._reader = ForcedCall() if request.forces_call else free

    def push(self, choice: Choice, text: str) -> list[Delta]:
        if self._reader:
            return self._reader.push(text, bool(choice.finish_reason), choice.finish_reason == "eos_token")
        return [{"content": text}]

    def finish_reason(self, choice: Choice) -> str | None:
        reason = openai.finish_reason(choice)
        return "tool_calls" if reason == "stop" and self._reader and self._reader.calls else reason


async def chat(service: Service, request: ChatRequest) -> Response:
    most = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    values = request.prompt() | await request.fields(service) | {"max_tokens": most}
    if request.logprobs:
        values |= {"return_token_details": True, "top_logprobs": request.top_logprobs}
    names = openai.NAMES
    if request.forces_call:  # The call is then the whole answer, and no stop string may cut it.
        values |= {"guided_decoding_guide_type": "grammar", "guided_decoding_guide": call_grammar(request.schemas)}
        values, names = values | {"stop_words": []}, names | {"guided_decoding_guide": "tools"}
    requests, messages = seeded(values, request.n), [_Message(request) for _ in range(request.n)]

    def describe(choice: Choice, piece: Piece) -> list[dict[str, Any]]:
        message = messages[choice.index]
        deltas = message.push(choice, piece.text) or [{}]
        # TGI's client needs the role in each.
        parts: list[dict[str, Any]] = [
            {"delta": {"role": "assistant", "tool_calls": None, **delta}, "finish_reason": None} for delta in deltas
        ]
        parts[-1] |= {"logprobs": _logprobs(request, piece.details.get("tokens", []))}
        parts[-1] |= {"finish_reason": message.finish_reason(choice)}
        return parts

    if request.stream:
        return EventStream(openai.chunks(service, request, requests, "chat.completion.chunk", describe, names))
    choices, described = await service.finish(requests, names), []
    for choice, message in zip(choices, messages, strict=True):
        whole = {"index": choice.index, "message": _joined(message.push(choice, choice.text))}
        logprobs = _logprobs(request, choice.tokens)
        described.append(whole | {"logprobs": logprobs, "finish_reason": message.finish_reason(choice)})
    head = await openai.envelope(service, "chat.completion", values)
    return json_response(head | {"choices": described, "usage": openai.usage(choices, request.n)})


async def chat_tokenize(service: Service, request: ChatRequest) -> Response:
    return json_response(await tgi.spans(service, request.prompt()))


def _joined(deltas: list[Delta]) -> dict[str, Any]:
    calls: list[dict[str, Any]] = []
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        if call.pop("index") == len(calls):
            calls.append(call)
        else:
            calls[-1]["function"]["arguments"] += call["function"]["arguments"]
    content = "".join(delta.get("content", "") for delta in deltas)
    return {
        "role": "assistant",
        **({"content": content or None, "tool_calls": calls} if calls else {"content": content}),
    }


def _logprobs(request: ChatRequest, tokens: list[dict[str, Any]]) -> dict[str, Any] | None:
    def entry(token: dict[str, Any]) -> dict[str, Any]:
        return {"token": token["text"], "logprob": token["logprob"], "bytes": list(token["text"].encode())}

    entries = [entry(token) | {"top_logprobs": [*map(entry, token["top_logprobs"])]} for token in tokens]
    return {"content": entries} if request.logprobs else None

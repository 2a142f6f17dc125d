"""The routes that only tokenize: TGI's /tokenize and /chat_tokenize, and vLLM's /tokenize, /detokenize and /render."""

from dataclasses import replace

from fastapi import Response
from msgspec import Raw, Struct

from trireme.config.request import SamplingParams
from trireme.gateway.dialects.openai.chat_prompt import chat_prompt
from trireme.gateway.dialects.openai.requests import ChatRequest
from trireme.gateway.dialects.responses.params import FIELD_NAMES, sampling_params
from trireme.gateway.dialects.responses.requests import ResponsesRequest
from trireme.gateway.dialects.tgi.inputs import with_inputs
from trireme.gateway.dialects.tgi.schema import GenerateRequest
from trireme.gateway.errors import GatewayError
from trireme.gateway.http import Body, json_list, json_response, parse_body, rendering
from trireme.gateway.service import Service
from trireme.text.details import PromptSpans

# Each form's names for the ensemble's fields.
_TGI_NAMES = {"text_input": "inputs"}
_VLLM_NAMES = {"text_input": "prompt", "allowed_tools": "tool_choice"}
_CHAT_NAMES = {"send text_input instead": "send inputs to /tokenize", "allowed_tools": "tool_choice"}


class SimpleToken(Struct):
    id: int
    text: str
    start: int  # In characters.
    stop: int


class ChatTokenizeResponse(Struct):
    tokenize_response: Raw  # An encoded list of SimpleToken.
    templated_text: str


class VllmTokenizeRequest(Body):
    """One with `messages` is also a ChatRequest, and one with `inputs` is TGI's."""

    inputs: object = None
    messages: object = None
    prompt: str | None = None
    model: str = ""
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class VllmTokenizeResponse(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeRequest(Body):
    tokens: list[int]
    model: str = ""


class DetokenizeResponse(Struct):
    prompt: str


class RenderResponse(Struct):
    """The part of vLLM's that its router reads."""

    token_ids: list[int]


async def tokenize(service: Service, request: VllmTokenizeRequest, body: bytes) -> Response:
    if request.inputs is not None:
        return await _tgi_tokenize(service, await parse_body(GenerateRequest, body))
    if (request.prompt is None) == (request.messages is None):
        raise GatewayError("validation", "Send one of inputs, prompt and messages.")
    if request.prompt is None:
        params = await chat_prompt(service, await parse_body(ChatRequest, body))
    else:
        params = SamplingParams(text_input=request.prompt, add_special_tokens=request.add_special_tokens)
    ids = (await _spans(service, params, _VLLM_NAMES)).ids
    spellings = (await service.ensemble.detokenize(ids)).spellings if request.return_token_strs else None
    limits = (await service.ensemble.cached_status()).limits
    return json_response(VllmTokenizeResponse(len(ids), limits.max_total_tokens, ids, spellings))


async def chat_tokenize(service: Service, request: ChatRequest) -> Response:
    params = replace(await chat_prompt(service, request), return_token_details=True)
    prompt = await _spans(service, params, _CHAT_NAMES)
    return json_response(ChatTokenizeResponse(await _tokens(prompt), prompt.text))


async def render_chat(service: Service, request: ChatRequest) -> Response:
    params = await chat_prompt(service, request)
    return json_response(RenderResponse((await _spans(service, params, _CHAT_NAMES)).ids))


async def render_responses(service: Service, request: ResponsesRequest) -> Response:
    params = await sampling_params(service, request)
    return json_response(RenderResponse((await _spans(service, params, FIELD_NAMES)).ids))


async def detokenize(service: Service, request: DetokenizeRequest) -> Response:
    try:
        return json_response(DetokenizeResponse((await service.ensemble.detokenize(request.tokens)).text))
    except GatewayError as error:
        raise error.with_field_names({"input_ids": "tokens"}) from None


async def _tgi_tokenize(service: Service, request: GenerateRequest) -> Response:
    params = SamplingParams(truncate=request.parameters.truncate, return_token_details=True)
    params = await with_inputs(service, params, request.inputs)
    return json_response(await _tokens(await _spans(service, params, _TGI_NAMES)))


async def _spans(service: Service, params: SamplingParams, field_names: dict[str, str]) -> PromptSpans:
    """They have offsets only with `return_token_details`."""
    try:
        return await service.ensemble.tokenize(params)
    except GatewayError as error:
        raise error.with_field_names(field_names) from None


async def _tokens(prompt: PromptSpans) -> Raw:
    tokens = (SimpleToken(id, prompt.text[start:stop], start, stop) for id, start, stop in prompt.spans())
    return await rendering(len(prompt.ids), lambda: json_list(tokens))

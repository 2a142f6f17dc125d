"""The routes that only tokenize: TGI's /tokenize and /chat_tokenize, and vLLM's /tokenize and /detokenize."""

from fastapi import Response
from msgspec import Struct

from trireme.config.request import SamplingParams
from trireme.gateway.dialects.openai.chat_prompt import chat_prompt
from trireme.gateway.dialects.openai.requests import ChatRequest
from trireme.gateway.dialects.tgi.schema import GenerateRequest
from trireme.gateway.errors import GatewayError
from trireme.gateway.http import Body, json_response, parse_body
from trireme.gateway.service import Service
from trireme.text.details import PromptSpans


class SimpleToken(Struct):
    id: int
    text: str
    start: int  # In characters.
    stop: int


class ChatTokenizeResponse(Struct):
    tokenize_response: list[SimpleToken]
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


async def tokenize(service: Service, request: VllmTokenizeRequest, body: bytes) -> Response:
    if request.inputs is not None:
        return await _tgi_tokenize(service, parse_body(GenerateRequest, body))
    if (request.prompt is None) == (request.messages is None):
        raise GatewayError("validation", "Send one of inputs, prompt and messages.")
    if request.prompt is None:
        params = chat_prompt(parse_body(ChatRequest, body))
    else:
        params = SamplingParams(text_input=request.prompt, add_special_tokens=request.add_special_tokens)
    ids = [token.id for token in (await service.ensemble.tokenize(params)).tokens]
    spellings = (await service.ensemble.detokenize(ids)).spellings if request.return_token_strs else None
    limits = (await service.ensemble.cached_status()).limits
    return json_response(VllmTokenizeResponse(len(ids), limits.max_total_tokens, ids, spellings))


async def chat_tokenize(service: Service, request: ChatRequest) -> Response:
    prompt = await service.ensemble.tokenize(chat_prompt(request))
    return json_response(ChatTokenizeResponse(_tokens(prompt), prompt.text))


async def detokenize(service: Service, request: DetokenizeRequest) -> Response:
    try:
        return json_response(DetokenizeResponse((await service.ensemble.detokenize(request.tokens)).text))
    except GatewayError as error:
        raise error.with_field_names({"input_ids": "tokens"}) from None


async def _tgi_tokenize(service: Service, request: GenerateRequest) -> Response:
    params = SamplingParams(text_input=request.inputs, truncate=request.parameters.truncate)
    return json_response(_tokens(await service.ensemble.tokenize(params)))


def _tokens(prompt: PromptSpans) -> list[SimpleToken]:
    return [SimpleToken(id, prompt.text[start:stop], start, stop) for id, start, stop in prompt.tokens]

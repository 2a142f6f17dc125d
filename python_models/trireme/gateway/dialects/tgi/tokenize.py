"""TGI's /tokenize and /chat_tokenize."""

from fastapi import Response
from msgspec import Struct

from trireme.config.request import SamplingParams
from trireme.gateway.dialects.openai.chat import chat_prompt
from trireme.gateway.dialects.openai.requests import ChatRequest
from trireme.gateway.dialects.tgi.schema import GenerateRequest
from trireme.gateway.http import json_response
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


async def tokenize(service: Service, request: GenerateRequest) -> Response:
    params = SamplingParams(text_input=request.inputs, truncate=request.parameters.truncate)
    return json_response(_tokens(await service.ensemble.tokenize(params)))


async def chat_tokenize(service: Service, request: ChatRequest) -> Response:
    prompt = await service.ensemble.tokenize(chat_prompt(request))
    return json_response(ChatTokenizeResponse(_tokens(prompt), prompt.text))


def _tokens(prompt: PromptSpans) -> list[SimpleToken]:
    return [SimpleToken(id, prompt.text[start:stop], start, stop) for id, start, stop in prompt.tokens]

"""What both of OpenAI's routes say about single tokens, as far as a request asked for it."""

from dataclasses import dataclass

from msgspec import UNSET, Raw, Struct, UnsetType

from trireme.backend.gateway_wire import PackedDetails
from trireme.gateway.dialects.openai.requests import OpenAIRequest
from trireme.gateway.http import json_list
from trireme.text.details import TokenDetail, TokenLogprob


class TopLogprob(Struct):
    token: str
    logprob: float | None
    bytes: list[int]


class Logprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class PromptLogprob(Struct):
    logprob: float | None
    rank: int | None  # From 1. None for a token of the prompt that is not among the likeliest.
    decoded_token: str


PromptLogprobs = Raw  # Encoded: null, and then for each later position a PromptLogprob for each token id.


@dataclass(frozen=True)
class TokenRenderer:
    request: OpenAIRequest
    alternatives: int  # How many `logprobs` is to show. The ensemble gives more if `prompt_logprobs` asks for more.

    def name(self, token: TokenLogprob) -> str:
        return f"token_id:{token.id}" if self.request.return_tokens_as_token_ids else token.text

    def top(self, token: TokenDetail) -> list[TokenLogprob]:
        return token.top_logprobs[: self.alternatives]

    def ids(self, ids: list[int]) -> list[int] | UnsetType:
        return ids if self.request.return_token_ids else UNSET

    def prompt_logprobs(self, prompt: PackedDetails) -> PromptLogprobs | UnsetType:
        """In vLLM's form."""
        count = self.request.prompt_logprobs
        if count is None or not prompt:
            return UNSET
        return json_list(_ranked(token, count) if position else None for position, token in enumerate(prompt))


def _ranked(token: TokenDetail, count: int) -> dict[int, PromptLogprob]:
    """The prompt's own token, and then the likeliest."""
    ranks = {each.id: rank for rank, each in enumerate(token.top_logprobs, 1)}
    shown = (token, *(each for each in token.top_logprobs[:count] if each.id != token.id))
    return {each.id: PromptLogprob(each.logprob, ranks.get(each.id), each.text) for each in shown}

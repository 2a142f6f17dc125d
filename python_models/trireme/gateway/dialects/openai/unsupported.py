"""The fields of OpenAI's and vLLM's requests that would change the answer, and that Trireme cannot obey.

Each is accepted with a value that asks for nothing, as clients often spell out their defaults.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from trireme.gateway.errors import GatewayError


class Unsupported(NamedTuple):
    neutral: tuple[Any, ...] = ()  # Besides null.
    fix: str = "Leave it out."


_EMPTY: tuple[Any, ...] = ("", [], {})

IN_BOTH_ROUTES = {
    "allowed_token_ids": Unsupported(_EMPTY, "Use structured_outputs or logit_bias."),
    "cache_salt": Unsupported(_EMPTY, "Leave it out. To share no prefixes, start with --prefix-cache-tokens 0."),
    "guided_whitespace_pattern": Unsupported(),
    "kv_transfer_params": Unsupported(_EMPTY),
    "logits_processors": Unsupported(_EMPTY),
    "logprob_token_ids": Unsupported(_EMPTY, "Ask for the likeliest tokens instead."),
    "repetition_detection": Unsupported(_EMPTY, "Use repetition_penalty or max_tokens."),
    "structural_tag": Unsupported(fix="Use a grammar."),
    "truncation_side": Unsupported(("left",), "Leave it out. A prompt is truncated from the left."),
    "use_beam_search": Unsupported((False,), "Sample several answers with n."),
    "vllm_xargs": Unsupported(_EMPTY),
    "watermarking": Unsupported((False,)),
}
IN_COMPLETIONS = IN_BOTH_ROUTES | {
    "prompt_embeds": Unsupported(_EMPTY, "Send text or token ids as prompt."),
    "suffix": Unsupported(("",), "Put the model's fill-in-the-middle tokens in the prompt."),
    "thinking_token_budget": Unsupported((-1,), "Use /v1/chat/completions."),
}
IN_CHATS = IN_BOTH_ROUTES | {
    "audio": Unsupported(fix="Leave it out. Answers are only text."),
    "best_of": Unsupported((1,), "Use n."),
    "chat_template": Unsupported(("",), "Leave it out, and start the server with --chat-template."),
    "echo": Unsupported((False,)),
    "function_call": Unsupported(("none", "auto"), "Use tools and tool_choice."),
    "functions": Unsupported(([],), "Send them as tools."),
    "modalities": Unsupported(([], ["text"]), "Leave it out. Answers are only text."),
    "moderation": Unsupported(),
    "return_prompt_text": Unsupported((False,), "Leave it out. /chat_tokenize returns that text."),
    "verbosity": Unsupported(("medium",), "Say it in the system message."),
    "web_search_options": Unsupported(fix="Offer a search as one of tools."),
}


def refuse_unsupported(body: Mapping[str, Any], fields: Mapping[str, Unsupported]) -> None:
    for name, value in body.items():
        if name in fields and value is not None and value not in fields[name].neutral:
            raise GatewayError("validation", f"{name} is not supported. {fields[name].fix}")

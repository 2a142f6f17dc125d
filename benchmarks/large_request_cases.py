"""The largest and most awkward requests that the default limits let in, for large_requests.py."""

from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]

_BODY = 1_900_000  # Just under --payload-limit.
_FIELD = 16_000_000  # Just under what Triton's own ports take in one field.
_HELLO = [{"role": "user", "content": "Hi"}]
_WORDS = "the rays of light "


def _text(length: int) -> str:
    return _WORDS * (length // len(_WORDS))


def _chat(**fields: Any) -> Fields:
    return {"messages": _HELLO, "max_tokens": 1} | fields


def _tools(count: int, parameters: Fields) -> list[Fields]:
    return [{"function": {"name": f"f{number}", "parameters": parameters}} for number in range(count)]


def _object(count: int, value: Callable[[int], Fields]) -> Fields:
    return {"type": "object", "properties": {f"p{number}": value(number) for number in range(count)}}


def _patterns(count: int) -> Fields:
    return _object(count, lambda number: {"type": "string", "pattern": f"^(?=.*a{number})(?!.*b).{{3,40}}$"})


def _forced(tools: list[Fields], **fields: Any) -> Fields:
    return _chat(tools=tools, tool_choice="required", **fields)


def _namespace() -> Fields:
    functions = [{"type": "function", "name": f"f{number}"} for number in range(2000)]
    return {"type": "namespace", "name": "n", "description": _text(_BODY // 2), "tools": functions}


def _turns() -> list[Fields]:
    short = [{"role": "assistant", "content": "a"}] * 25_000
    return [{"role": "assistant", "content": _text(_BODY // 2)}, *short]


_SCORED = {"max_tokens": 1, "prompt_logprobs": 20}
_LONG_ANSWER = {"max_tokens": 1000, "ignore_eos": True}

# The route and the body.
GATEWAY: dict[str, Callable[[], tuple[str, Fields]]] = {
    "prompt of 600,000 objects": lambda: ("/v1/completions", {"prompt": [{}] * 600_000}),
    "prompt of 900,000 ids, n=16": lambda: ("/v1/completions", {"prompt": [1] * 900_000, "n": 16}),
    "the same, truncated": lambda: ("/v1/completions", {"prompt": [1] * 900_000, "n": 16, "truncate_prompt_tokens": 9}),
    "900,000 wrong stop strings": lambda: ("/invocations", {"inputs": "a", "parameters": {"stop": [0] * 900_000}}),
    "150,000 wrong biases": lambda: (
        "/v1/completions",
        {"prompt": "a", "logit_bias": dict.fromkeys(range(150_000), "")},
    ),
    "450,000 wrong prompts": lambda: ("/v1/completions", {"prompt": [0.5] * 450_000}),
    "18 prompts, 150,000 biases": lambda: (
        "/v1/completions",
        {"prompt": ["a"] * 18, "logit_bias": dict.fromkeys(range(150_000), 1)},
    ),
    "a choice of 1.9 MB": lambda: ("/v1/completions", {"prompt": "a", "guided_choice": ["!" * _BODY]}),
    "60 prompts, n=2, 256 bad words": lambda: (
        "/v1/completions",
        {"prompt": [_text(4000)] * 60, "n": 2, "max_tokens": 1, "bad_words": [f"{n} {_text(40)}" for n in range(256)]},
    ),
    "24,000 scored tokens": lambda: ("/v1/completions", {"prompt": [7] * 24_000, **_SCORED}),
    "the same, echoed in a stream": lambda: (
        "/v1/completions",
        {"prompt": [7] * 24_000, "max_tokens": 1, "echo": True, "logprobs": 20, "stream": True},
    ),
    "8 prompts of 2,000 scored tokens": lambda: ("/v1/completions", {"prompt": [[7] * 2000] * 8, **_SCORED}),
    "8 answers of 1,000 scored tokens": lambda: (
        "/v1/chat/completions",
        _chat(n=8, logprobs=True, top_logprobs=20, **_LONG_ANSWER),
    ),
    "chat of 1.9 MB, n=16": lambda: (
        "/v1/chat/completions",
        _chat(messages=[{"role": "user", "content": _text(_BODY)}], n=16, truncate_prompt_tokens=9),
    ),
    "chat of 99,000 objects": lambda: ("/v1/chat/completions", _chat(messages=[{}] * 99_000)),
    "20,000 tools": lambda: ("/v1/chat/completions", _chat(tools=_tools(20_000, {}))),
    "a forced call with patterns, n=4": lambda: ("/v1/chat/completions", _forced(_tools(1, _patterns(200)), n=4)),
    "Messages of 70,000 blocks": lambda: (
        "/v1/messages",
        _chat(messages=[{"role": "user", "content": [{"type": "text", "text": "a"}] * 70_000}]),
    ),
    "Messages of 25,000 turns to join": lambda: ("/v1/messages/count_tokens", {"messages": _turns()}),
    "Responses of 99,000 items": lambda: ("/v1/responses", {"input": [{"role": "user"}] * 99_000}),
    "Responses with a wordy namespace": lambda: ("/v1/responses", {"input": "a", "tools": [_namespace()]}),
    "TGI's /tokenize of 1.9 MB": lambda: ("/tokenize", {"inputs": "~" * _BODY}),
    "vLLM's /tokenize of 1.9 MB": lambda: ("/tokenize", {"prompt": "~" * _BODY, "return_token_strs": True}),
    "/chat_tokenize of control tokens": lambda: (
        "/chat_tokenize",
        {"messages": [{"role": "user", "content": "<|end|>" * (_BODY // 7)}]},
    ),
    "/detokenize of 900,000 ids": lambda: ("/detokenize", {"tokens": [7] * 900_000}),
}

# The ensemble's inputs. A list or a dict is sent as JSON.
TRITON: dict[str, Callable[[], Fields]] = {
    "text of 16 MB": lambda: {"text_input": "~" * _FIELD},
    "the same, truncated": lambda: {"text_input": "~" * _FIELD, "truncate": 9},
    "4 million ids": lambda: {"input_ids": (7,) * 4_000_000},
    "10,000 messages of 16 MB": lambda: {"messages": [{"role": "user", "content": _text(1500)}] * 10_000},
    "16 MB of control tokens": lambda: {"messages": [{"role": "user", "content": "<|end|>" * (_FIELD // 7)}]},
    "messages of 5 million objects": lambda: {"messages": [{}] * 5_000_000},
    "a tool of 290,000 numbers": lambda: {"messages": _HELLO, "tools": _tools(1, {"enum": [1 / 3e200] * 290_000})},
    "a tool of 20,000 properties": lambda: {
        "messages": _HELLO,
        "tools": _tools(1, _object(20_000, lambda _: {"type": "integer"})),
        "tool_choice": "auto",
        "truncate": 9,
    },
    "290,000 biases": lambda: {"text_input": "a", "logit_bias": dict.fromkeys(range(290_000), 1)},
}

"""A request's fields. SamplingParams is their one table, for validation, config.pbtxt and docs/reference.md."""

import secrets
from array import array
from collections.abc import Collection, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trireme.config import limits as size_limits
from trireme.config.errors import RequestError, did_you_mean, prompt_too_long
from trireme.config.images import TEXT_ONLY, PromptImage, parse_images
from trireme.config.parsing import Parsing
from trireme.config.tensor import Tensor, parse_value

PROMPT_FIELDS = ("text_input", "messages", "input_ids")
MOST_BANNED_SEQUENCES = 2 * size_limits.WORDS  # Each of bad_words is banned with and without a leading space.
_MOST_BANNED_TOKENS = MOST_BANNED_SEQUENCES * size_limits.WORD_LENGTH


def _field(datatype: str, default: Any, doc: str, **rules: Any) -> Any:
    return field(default=default, metadata={"tensor": Tensor(datatype, doc, **rules)})


@dataclass(frozen=True)
class SamplingParams:
    """Everything that a client can send: the prompt, how to sample, when to stop and what to return."""

    text_input: str | None = _field("STRING", None, "The prompt as text.")
    messages: str | None = _field("STRING", None, "A chat, as a JSON list, for the chat template.")
    input_ids: tuple[int, ...] | None = _field("INT32", None, "The prompt as token ids.", many=True, low=0)
    tools: str | None = _field("STRING", None, "With `messages`: functions to tell the model of, as OpenAI's JSON.")
    tool_choice: str = _field(
        "STRING",
        "",
        "Whether the model may or must call one of `tools`. Any value turns `parse_response` on. Default: `auto`.",
        choices=("", "auto", "none", "required"),
    )
    allowed_tools: tuple[str, ...] = _field(
        "STRING", (), "The names of the tools that it may call. Default: all.", many=True
    )
    parallel_tool_calls: bool = _field("BOOL", True, "If false, the answer ends with its first call.")
    chat_template_kwargs: str = _field(
        "STRING", "", 'With `messages`: variables for the template, as JSON: `{"enable_thinking": false}`.'
    )
    reasoning_effort: str = _field(
        "STRING",
        "",
        "With `messages`: how long the model should think, if its template can tell it.",
        choices=("", "none", "minimal", "low", "medium", "high", "xhigh", "max"),
    )
    thinking_token_budget: int | None = _field(
        "INT32", None, "With `parse_response`: reasoning is closed after so many tokens.", low=0
    )
    continue_final_message: bool | None = _field(
        "BOOL", None, "Continue the last message instead of answering it. Default: if it is the assistant's."
    )
    add_generation_prompt: bool = _field("BOOL", True, "End the chat with the start of the assistant's turn.")
    add_special_tokens: bool | None = _field(
        "BOOL", None, "Let the tokenizer add its BOS and the like. Default: to `text_input`, but not to `messages`."
    )
    truncate: int | None = _field("INT32", None, "Keep so many tokens: an added BOS, and the prompt's last.", low=1)
    adapter_id: str = _field("STRING", "", "An adapter's name. Default: the base.")

    max_tokens: int | None = _field("INT32", None, "Default: what the context has left.", low=1)
    min_tokens: int = _field("INT32", 0, "No EOS before this many tokens.", low=0, alias="min_length")
    stop_words: tuple[str, ...] = _field(
        "STRING", (), "The answer ends before the first of these. Empty strings are ignored.", many=True
    )
    end_id: int = _field("INT32", -1, "A further EOS token; -1 is none.", low=-1)
    stop_token_ids: tuple[int, ...] = _field(
        "INT32", (), "The answer ends at any of these tokens, even with `ignore_eos`.", many=True, low=0
    )
    include_stop_str_in_output: bool = _field("BOOL", False, "Keep the stop string or the stop token in the text.")
    ignore_eos: bool = _field("BOOL", False, "Go on after an EOS token.")

    temperature: float = _field("FP32", 0.0, "0 is greedy.", low=0)
    top_k: int = _field("INT32", 0, "Sample among the k likeliest tokens; 0 is all.", low=0)
    top_p: float = _field("FP32", 1.0, "Sample among the likeliest tokens with this mass.", above=0, high=1)
    min_p: float = _field("FP32", 0.0, "Drop tokens under this share of the likeliest's.", low=0, high=1)
    typical_p: float = _field("FP32", 1.0, "Sample among the most typical with this mass.", above=0, high=1)
    repetition_penalty: float = _field("FP32", 1.0, "On tokens of the prompt and the answer.", above=0)
    presence_penalty: float = _field("FP32", 0.0, "Taken once from the logit of a token in the answer.")
    frequency_penalty: float = _field("FP32", 0.0, "Taken from its logit for each time it is there.")
    bad_words: tuple[str, ...] = _field(
        "STRING", (), "Their tokens, with or without a leading space, are never completed.", many=True
    )
    logit_bias: str = _field("STRING", "", 'Added to the logits of these ids, as JSON: `{"42": -100}`.')
    seed: int | None = _field("UINT64", None, "The same seed gives the same sample. Default: random.", low=0)

    guided_decoding_guide_type: str = _field(
        "STRING",
        "",
        "What the answer [must match](#structured-output).",
        choices=("", "json", "json_schema", "regex", "ebnf_grammar", "grammar"),
    )
    guided_decoding_guide: str = _field(
        "STRING", "", "The schema, pattern or grammar.", most_bytes=size_limits.GRAMMAR_BYTES
    )

    stream: bool = _field("BOOL", False, "Send the answer as it grows. No effect on `ensemble_unary`.")
    skip_special_tokens: bool = _field("BOOL", True, "Leave special tokens out of the text.")
    exclude_input_in_output: bool = _field("BOOL", True, "If false, the text begins with the prompt.")
    parse_response: bool = _field(
        "BOOL", False, "With `messages`: move reasoning and tool calls from the text to outputs of their own."
    )
    return_log_probs: bool = _field("BOOL", False, "Fill `output_log_probs`.")
    return_token_details: bool = _field("BOOL", False, "Fill `token_details`.")
    top_logprobs: int = _field("INT32", 0, "Alternatives for each token in `token_details`.", low=0, high=20)
    return_prompt_log_probs: bool = _field("BOOL", False, "Score the prompt in `token_details`.")

    return_num_input_tokens: bool = _field("BOOL", False, "No effect: the count is always sent.")
    return_num_output_tokens: bool = _field("BOOL", False, "No effect: the count is always sent.")
    pad_id: int | None = _field("INT32", None, "No effect.")
    beam_width: int = _field("INT32", 1, "There is no beam search.", low=1, high=1)
    length_penalty: float = _field("FP32", 1.0, "No effect: it ranks the beams of a beam search.")
    num_return_sequences: int = _field("INT32", 1, "Send a request for each sample.", low=1, high=1)
    return_context_logits: bool = _field("BOOL", False, "See `return_prompt_log_probs`.", only_false=True)
    return_generation_logits: bool = _field("BOOL", False, "See `top_logprobs`.", only_false=True)
    return_perf_metrics: bool = _field("BOOL", False, "See Triton's metrics port.", only_false=True)

    images: tuple[bytes, ...] = _field(
        "STRING", (), "The prompt's [images](images.md), as files' bytes or data URLs.", many=True, holds_images=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validates Python values, or those read from tensors. None stands for the default."""
        parsed: dict[str, Any] = {}
        for name, value in values.items():
            if name not in INPUTS:
                raise RequestError(f"Unknown field {name[:200]}.{did_you_mean(name, INPUTS)}")
            own_name = INPUTS[name].name  # `name` may be its alias.
            tensor = tensor_of(INPUTS[name])
            if value is None:
                continue
            if own_name in parsed:
                raise RequestError(f"{own_name} and {tensor.alias} are the same field. Send one of them.")
            parsed[own_name] = parse_value(name, tensor, value)
        return cls(**parsed)

    def changed(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        return {name: value for name, value in vars(self).items() if value != INPUTS[name].default}

    @property
    def parses_response(self) -> bool:
        return self.parse_response or bool(self.tool_choice)

    @property
    def wants_details(self) -> bool:
        return self.return_token_details or self.return_prompt_log_probs or self.top_logprobs > 0

    @property
    def wants_logprobs(self) -> bool:
        return self.return_log_probs or self.wants_details


def tensor_of(entry: Field[Any]) -> Tensor:
    tensor: Tensor = entry.metadata["tensor"]
    return tensor


# Every name that a request may use, aliases included.
INPUTS = {name: entry for entry in fields(SamplingParams) for name in (entry.name, tensor_of(entry).alias) if name}

OUTPUTS = {
    "text_output": Tensor("STRING", "The new text."),
    "output_ids": Tensor("INT32", "The new tokens, an ending EOS included.", many=True),
    "output_log_probs": Tensor(
        "FP32", "Theirs, before penalties, temperature and filters; empty unless asked for.", many=True
    ),
    "token_details": Tensor("STRING", "JSON, described below; empty unless asked for."),
    "finish_reason": Tensor("STRING", "Empty until the last response: `length`, `eos_token`, `stop_sequence`."),
    "num_input_tokens": Tensor("INT32", "The prompt's length."),
    "num_output_tokens": Tensor("INT32", "How many tokens this response holds."),
    "num_cached_tokens": Tensor("INT32", "In the last response only: the prompt's tokens from the prefix cache."),
    "cum_log_probs": Tensor("FP32", "Only with `return_log_probs`: their sum over the answer so far."),
    "reasoning_output": Tensor("STRING", "Only with `parse_response`: the new reasoning."),
    "tool_calls": Tensor("STRING", "Only with `parse_response`: JSON, described below; empty if nothing is new."),
    "num_reasoning_tokens": Tensor("INT32", "Only with `parse_response`: those among this response's tokens."),
}


# Of the model `ensemble_adapters`.
ADAPTER_INPUTS = {
    "action": Tensor("STRING", "`load` or `unload`."),
    "lora_name": Tensor("STRING", "The name that requests give as `adapter_id`."),
    "lora_path": Tensor("STRING", "To load: a folder on the server, or a Hub id."),
}
ADAPTER_OUTPUTS = {"lora_names": Tensor("STRING", "All adapters that are now served.", many=True)}


@dataclass(frozen=True)
class Limits:
    """What the loaded model allows a request."""

    max_input_tokens: int
    max_total_tokens: int
    vocab_size: int
    encoder: bool = False  # The prompt is an encoder's input, not the start of the answer.
    adapters: tuple[str, ...] = ()  # The names that a request may choose.
    # The KV cache's size, which is known once the model has loaded.
    block_size: int = field(default=0, compare=False)
    cache_blocks: int = field(default=0, compare=False)
    image_refusal: str = field(default=TEXT_ONLY, compare=False)  # Why it takes no images. Empty if it does.


@dataclass(frozen=True)
class Request:
    """A tokenized request, as the engine takes it. Its params no longer hold the prompt."""

    prompt: list[int]
    params: SamplingParams
    banned: list[list[int]]  # bad_words, as tokens.
    bias: dict[int, float] = field(default_factory=dict)  # logit_bias, parsed.
    grammar: str = ""  # The schema, pattern or grammar for structured output, in llguidance's form.
    parsing: Parsing | None = None  # Set if the answer is parsed. Then `grammar` is one for a ChatGrammar.
    images: tuple[PromptImage, ...] = ()  # In the prompt's order.

    @cached_property
    def bias_arrays(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The ids and the amounts. It may have one for each token, so a step must not loop over them."""
        return np.fromiter(self.bias, np.int64), np.fromiter(self.bias.values(), np.float32)

    @cached_property
    def banned_endings(self) -> list[tuple[bytes, int]]:
        """Each banned sequence's earlier tokens, packed for a quick comparison, and its last."""
        return [(pack_tokens(word[:-1]), word[-1]) for word in self.banned]

    def check(self, limits: Limits) -> None:
        """Raises RequestError if the model cannot serve it."""
        length = len(self.prompt)
        max_tokens = self.params.max_tokens
        if length > limits.max_input_tokens:
            raise RequestError(prompt_too_long(length, limits.max_input_tokens, limits.max_total_tokens, max_tokens))
        if length == 0:
            raise RequestError("The prompt (text_input, messages or input_ids) is empty. Send some text.")
        if (adapter := self.params.adapter_id) and adapter not in limits.adapters:
            known = ", ".join(limits.adapters) or "none. Give it some with --lora-adapters"
            raise RequestError(f"adapter_id {adapter[:100]!r} is unknown. The server has: {known}.")
        if limits.encoder and self.params.return_prompt_log_probs:
            raise RequestError("return_prompt_log_probs has no meaning for an encoder-decoder model. Leave it out.")
        room = limits.max_total_tokens - length
        if max_tokens is not None and max_tokens > room:
            raise RequestError(
                f"The prompt's {length} tokens and max_tokens {max_tokens} make {length + max_tokens}, and "
                f"max_total_tokens is {limits.max_total_tokens}. Set max_tokens to at most {room}."
            )
        if self.params.min_tokens > (max_tokens or room):
            raise RequestError(
                f"min_tokens is {self.params.min_tokens}, but max_tokens is {max_tokens or room}. "
                "Lower the first or raise the second."
            )
        if self.images:
            self._check_images(limits)
        self._check_rules()
        self._check_token_ids(limits)

    def _check_images(self, limits: Limits) -> None:
        if limits.image_refusal:
            raise RequestError(limits.image_refusal)
        parse_images([image.data for image in self.images])
        end = 0
        for image in self.images:
            if not 0 < image.columns <= image.tokens:
                raise RequestError("An image must have at least one line of tokens in the prompt.")
            for run in image.runs:
                if not end <= run.start < run.stop <= len(self.prompt):
                    raise RequestError("The images' tokens must follow each other within the prompt.")
                end = run.stop

    def _check_rules(self) -> None:
        if not all(self.banned):
            raise RequestError("bad_words holds a sequence of no tokens. Leave it out.")
        if (tokens := sum(map(len, self.banned))) > _MOST_BANNED_TOKENS:
            raise RequestError(f"bad_words may make {_MOST_BANNED_TOKENS} tokens in all, not {tokens}. Send fewer.")
        if not all(-100 <= amount <= 100 for amount in self.bias.values()):
            raise RequestError("logit_bias must give token ids a number from -100 to 100.")
        scored = len(self.prompt) * (1 + self.params.top_logprobs)
        if self.params.return_prompt_log_probs and scored > size_limits.PROMPT_LOGPROBS:
            raise RequestError(
                f"Scoring {len(self.prompt)} tokens with {self.params.top_logprobs} alternatives each makes {scored} "
                f"log-probabilities, and a prompt may have {size_limits.PROMPT_LOGPROBS}. "
                "Ask for fewer alternatives, or shorten it."
            )
        if self.parsing:
            self.parsing.check()

    def _check_token_ids(self, limits: Limits) -> None:
        end = [] if self.params.end_id == -1 else [self.params.end_id]
        banned = [token for word in self.banned for token in word]
        named: dict[str, Collection[int]] = {
            "input_ids": self.prompt,
            "end_id": end,
            "stop_token_ids": self.params.stop_token_ids,
            "bad_words": banned,
            "logit_bias": self.bias,
        }
        for name, ids in named.items():
            for token in (min(ids), max(ids)) if ids else ():
                if not 0 <= token < limits.vocab_size:
                    raise RequestError(
                        f"{name} holds token {token}, and the model's ids run from 0 to {limits.vocab_size - 1}."
                    )

    def admit(self, limits: Limits) -> Self:
        """Checks it, and fills in max_tokens and the seed, so that a restarted engine continues it the same way."""
        self.check(limits)
        max_tokens = self.params.max_tokens or limits.max_total_tokens - len(self.prompt)
        seed = secrets.randbits(64) if self.params.seed is None else self.params.seed
        return replace(self, params=replace(self.params, max_tokens=max_tokens, seed=seed))


def pack_tokens(tokens: list[int]) -> bytes:
    return array("i", tokens).tobytes()

"""The checkpoint's tokenizer and chat template. They give transformers' tokens without importing transformers."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import groupby, pairwise, takewhile
from pathlib import Path

import tokenizers

from trireme.checkpoint.ask_transformers import cached_answer
from trireme.config.errors import RequestError, prompt_too_long
from trireme.config.images import TEXT_ONLY
from trireme.config.limits import TOKENIZE_BYTES, parse_json
from trireme.config.request import PROMPT_FIELDS, Limits, Request, SamplingParams
from trireme.text.chat import ChatTemplate
from trireme.text.control_tokens import MarkedEncoder, Prompt, spans_of
from trireme.text.converted_file import ConvertedTokenizer
from trireme.text.details import PromptSpans, TokenSpan
from trireme.text.grammar import grammar_of, guide_text
from trireme.text.images.prompt import ImagePrompts, LaidOutImage
from trireme.text.parsers.detect import GENERIC, choose
from trireme.text.parsers.grammars.response import without_forcing
from trireme.text.parsers.plan import plan_response
from trireme.text.parsers.write import write_calls

# A normalizer may drop characters, so a token is allowed at least this many, however short the vocabulary's are.
_MIN_CHARACTERS_PER_TOKEN = 16
_LONG_TEXT = 1 << 19  # Characters.
_LONG_IDS = 4096


def converted(files: list[Path], family: str, trust_remote_code: bool = False) -> Path:
    """Converts a checkpoint's tokenizer files into the one file that Tokenizer reads. It is cached by their content.

    `family` is the model_type, which picks the tokenizer's class if the files do not name one.
    """
    folder = files[0].parent
    if trust_remote_code:
        files = [*files, *sorted(folder.glob("*.py"))]
    return cached_answer(
        "trireme.text.convert",
        files,
        [family, str(trust_remote_code), *(str(file.relative_to(folder)) for file in files)],
        doing="Converting the tokenizer",
        failure=f"transformers cannot load the tokenizer in {folder} ({{}}). "
        "Restore its files, or pass --tokenizer with another Hub id or folder.",
    )


class Tokenizer:
    """Encodes and decodes text, and turns a request's fields into the tokenized Request that the engine takes."""

    def __init__(
        self,
        path: Path,
        continues_prompts: bool = True,
        chat_template: str | None = None,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
    ) -> None:
        """`path` comes from converted(), and `chat_template` replaces the checkpoint's templates.

        `continues_prompts` is false for an encoder-decoder model, whose answer is a text of its own.
        """
        self._recent_bad_word_ids = lru_cache(4)(self._bad_word_ids)  # All prompts of an HTTP request have the same.
        stored = ConvertedTokenizer(**json.loads(path.read_bytes()))
        self.continues_prompts = continues_prompts
        self.eos_token_id = stored.eos_token_id
        self.images: ImagePrompts | None = None  # Is set for a model that takes them.
        self.image_refusal = TEXT_ONLY  # Or else this says why it does not.
        self._bos = stored.special_tokens.get("bos_token")
        self._backend = tokenizers.Tokenizer.from_str(stored.tokenizer)
        self._backend.encode_special_tokens = stored.split_special_tokens
        self._longest_token = stored.longest_token
        self._separators = frozenset(stored.separator_ids)
        self._token_texts: dict[int, str] = {}
        # Whether a token's bytes are the same after any other token.
        self.is_byte_level = isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel) and not self._separators
        self.template = ChatTemplate(
            chat_template or stored.chat_template,
            stored.special_tokens,
            tool_source=None if chat_template else stored.tool_template,
            image_source=None if chat_template else stored.image_template,
            added_tokens={token.content: token.special for token in self._backend.get_added_tokens_decoder().values()},
        )
        self.formats = choose(self.template, self.added_tokens.values(), tool_call_parser, reasoning_parser)
        if self.formats.tools != GENERIC:
            self.template.write_calls = partial(write_calls, self.formats.response.calls[0])

    @cached_property
    def _marked_encoder(self) -> MarkedEncoder:
        return MarkedEncoder(self._backend, self.template.control_tokens())

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        return {id: token.content for id, token in self._backend.get_added_tokens_decoder().items()}

    def mark_ids(self, with_calls: bool) -> frozenset[int]:
        """The special tokens that the markup of reasoning, and perhaps that of calls, is made of."""
        return self._mark_ids[with_calls]

    @cached_property
    def _mark_ids(self) -> dict[bool, frozenset[int]]:
        markup = {with_calls: "\n".join(self.formats.response.marks(with_calls)) for with_calls in (False, True)}
        return {
            with_calls: frozenset(id for id in self.special_ids if self.added_tokens[id] in text)
            for with_calls, text in markup.items()
        }

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(id for id, token in self._backend.get_added_tokens_decoder().items() if token.special)

    @property
    def size(self) -> int:
        """How many tokens it has, added ones included."""
        return int(self._backend.get_vocab_size())

    def to_json(self) -> str:
        """The text of a tokenizer.json."""
        return str(self._backend.to_str())

    def undecodable_ids(self, vocab_size: int) -> list[int]:
        """The model's ids that have no token. An embedding often has more rows than its tokenizer has tokens."""
        return [id for id in range(vocab_size) if self._backend.id_to_token(id) is None]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The "fast" variant computes no offsets, and exists only for batches.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def token_text(self, id: int) -> str:
        """One token, decoded alone. Streams ask for each of their tokens, so it is remembered."""
        text = self._token_texts.get(id)
        if text is None:
            text = self._token_texts[id] = self.decode([id])
        return text

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        if not self._separators:
            if len(ids) > _LONG_IDS:  # Only the variant for batches lets go of the interpreter's lock.
                return str(self._backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0])
            return str(self._backend.decode(ids, skip_special_tokens=skip_special_tokens))
        # Each run between separators was encoded alone, and gained a leading space. Decoding it alone removes that.
        parts = []
        for is_separator, run in groupby(ids, lambda id: id in self._separators):
            if is_separator:
                parts += [self._backend.id_to_token(id) or "" for id in run]
            else:
                parts.append(self._backend.decode(list(run), skip_special_tokens=skip_special_tokens))
        return "".join(parts)

    def tokenize(self, params: SamplingParams, limits: Limits) -> Request:
        """Encodes the prompt and the bad words, and parses the logit bias, the grammar and the tools."""
        bias = _parse_logit_bias(params.logit_bias) if params.logit_bias else {}
        if params.tool_choice == "required":  # The call is the whole answer, and no stop string may cut it.
            params = replace(params, stop_words=(), guided_decoding_guide_type="", guided_decoding_guide="")
        grammar = grammar_of(params)
        prompt = self._prompt(params)
        laid_out: list[LaidOutImage] = []
        if prompt and (params.images or prompt.image_urls):
            most_tokens = None if params.truncate else limits.max_input_tokens
            params, prompt, laid_out = self._with_images(params, prompt, most_tokens)
        ids = self._truncate(self._prompt_ids(prompt, params, limits), params)
        ids, images = self._image_prompts().locate(ids, laid_out) if laid_out else (ids, ())
        _check_length(len(ids), params, limits)
        parsing = None
        if params.parses_response:
            if prompt is None:
                raise RequestError("parse_response and tool_choice cannot go with input_ids. Send messages instead.")
            parsing, grammar = plan_response(self.formats.response, params, grammar, prompt.text, prompt.continued)
        elif params.allowed_tools or not params.parallel_tool_calls or params.thinking_token_budget is not None:
            raise RequestError(
                "allowed_tools, parallel_tool_calls and thinking_token_budget apply only to a parsed answer. "
                "Set parse_response."
            )
        if grammar and parsing is None and self._spells_tag(guide_text(params)):
            grammar = without_forcing(grammar)  # llguidance would force the tag's own token, and then refuse it.
        banned = self._recent_bad_word_ids(params.bad_words)
        # These can be megabytes long, and the engine needs only what was made of them.
        params = replace(
            params,
            text_input=None,
            messages=None,
            input_ids=None,
            images=(),
            tools=None,
            chat_template_kwargs="",
            logit_bias="",
            guided_decoding_guide="",
        )
        return Request(ids, params, banned, bias, grammar, parsing, images)

    def spans(self, params: SamplingParams, with_offsets: bool = True) -> PromptSpans:
        """The prompt's text and its tokens, for the gateway's /tokenize."""
        prompt = self._prompt(params) or Prompt("")
        if params.images or prompt.image_urls:
            params, prompt, _ = self._with_images(params, prompt)
        if (size := len(prompt.text.encode())) > TOKENIZE_BYTES:
            raise RequestError(f"A text to tokenize may have {TOKENIZE_BYTES} bytes, not {size}. Send it in parts.")
        if not with_offsets:
            return PromptSpans(prompt.text, self._truncate(self._ids(prompt, params), params), [], [])
        ids, starts, lengths = [], [], []
        for id, start, stop in self._spans(prompt, _adds_special_tokens(params)):
            ids.append(id)
            starts.append(start)
            lengths.append(stop - start)
        ids, starts, lengths = (self._truncate(column, params) for column in (ids, starts, lengths))
        steps = [start - before for before, start in pairwise([0, *starts])]
        return PromptSpans(prompt.text, ids, steps, lengths)

    def _spans(self, prompt: Prompt, add_special_tokens: bool) -> Iterator[TokenSpan]:
        if prompt.breaks:
            return self._marked_encoder.spans(prompt, add_special_tokens)
        [encoding] = self._backend.encode_batch([prompt.text], add_special_tokens=add_special_tokens)
        return spans_of(encoding)

    def _ids(self, prompt: Prompt, params: SamplingParams) -> list[int]:
        if prompt.breaks:
            return [span.id for span in self._spans(prompt, _adds_special_tokens(params))]
        return self.encode(prompt.text, _adds_special_tokens(params))

    def _prompt(self, params: SamplingParams) -> Prompt | None:
        """None if the prompt came as ids."""
        given = [name for name in PROMPT_FIELDS if getattr(params, name) is not None]
        if len(given) != 1:
            raise RequestError(
                f"Send exactly one of {', '.join(PROMPT_FIELDS)}; this request has {' and '.join(given) or 'none'}."
            )
        if params.messages is not None:
            return self.template.prompt(params, lambda: self._image_prompts().marks)
        if params.tools:
            raise RequestError("tools go into the chat template. Send messages with them, as the prompt.")
        for name in ("chat_template_kwargs", "reasoning_effort"):
            if getattr(params, name):
                raise RequestError(f"{name} goes into the chat template. Send messages with it, as the prompt.")
        if params.images:
            images = self._image_prompts()
            if params.text_input is None:
                raise RequestError("images cannot go with input_ids. Send text_input or messages with them.")
            return Prompt(images.placed_in(params.text_input, len(params.images)))
        return None if params.text_input is None else Prompt(params.text_input)

    def _image_prompts(self) -> ImagePrompts:
        if not self.images:
            raise RequestError(self.image_refusal)
        return self.images

    def _with_images(
        self, params: SamplingParams, prompt: Prompt, most_tokens: int | None = None
    ) -> tuple[SamplingParams, Prompt, list[LaidOutImage]]:
        """Expands the placeholders. As in transformers' processors, a chat gets a BOS if it has none."""
        if params.add_special_tokens is None and params.messages is not None:
            params = replace(params, add_special_tokens=not (self._bos and prompt.text.startswith(self._bos)))
        images = self._image_prompts()
        laid_out = images.lay_out(params.images, prompt.image_urls, most_tokens)
        return params, images.expand(prompt, laid_out), laid_out

    def _prompt_ids(self, prompt: Prompt | None, params: SamplingParams, limits: Limits) -> list[int]:
        if prompt is None:
            return list(params.input_ids or ())
        # Encoding megabytes would take seconds and gigabytes, only to show that they cannot fit.
        max_characters = (limits.max_input_tokens + 1) * max(self._longest_token, _MIN_CHARACTERS_PER_TOKEN)
        if len(prompt.text) > max_characters and not params.truncate:
            raise _too_long(len(prompt.text), params, limits, in_characters=True)
        length = min(_LONG_TEXT, max_characters)
        while True:  # Ever longer endings, until one is all that matters. The margin is for the tokens at the cut.
            ids = self._ids(prompt.tail(length), params)
            if length >= min(len(prompt.text), max_characters):
                return ids
            if len(ids) > 2 * limits.max_input_tokens:
                if not params.truncate:
                    raise _too_long(len(prompt.text), params, limits, in_characters=True)
                return ids
            length = min(2 * length, max_characters)

    def _truncate(self, tokens: list[int], params: SamplingParams) -> list[int]:
        """Drops tokens from the left. A BOS that the tokenizer added stays, as many models need it."""
        if not params.truncate or len(tokens) <= params.truncate:
            return tokens
        leading = 0
        if params.input_ids is None and _adds_special_tokens(params):
            is_added = self._backend.encode("a").special_tokens_mask
            leading = min(len(list(takewhile(bool, is_added))), params.truncate - 1)
        trailing = params.truncate - leading
        return tokens[:leading] + tokens[-trailing:]

    def _spells_tag(self, text: str) -> bool:
        """Whether it has a token that is no text to llguidance: a special one, or an added one such as <think>."""
        added = self.added_tokens.keys() & self.encode(text, add_special_tokens=False)
        return any(id in self.special_ids or self.added_tokens[id].startswith("<") for id in added)

    def _bad_word_ids(self, words: Sequence[str]) -> list[list[int]]:
        """Each word as it was given, and after a space, where it has other tokens."""
        spellings = {*words, *(" " + word.lstrip() for word in words if word.strip())}
        return [ids for text in sorted(spellings) if (ids := self.encode(text, add_special_tokens=False))]


def _check_length(tokens: int, params: SamplingParams, limits: Limits) -> None:
    if tokens > limits.max_input_tokens:
        raise _too_long(tokens, params, limits)


def _too_long(length: int, params: SamplingParams, limits: Limits, in_characters: bool = False) -> RequestError:
    return RequestError(
        prompt_too_long(length, limits.max_input_tokens, limits.max_total_tokens, params.max_tokens, in_characters)
    )


def _adds_special_tokens(params: SamplingParams) -> bool:
    """A chat template writes its own, so they are added to a chat only on request."""
    return params.messages is None if params.add_special_tokens is None else params.add_special_tokens


@lru_cache(2)  # All prompts of an HTTP request have the same.
def _parse_logit_bias(text: str) -> dict[int, float]:
    example = '{"42": -100}'
    given = parse_json("logit_bias", text, example)
    if not isinstance(given, dict) or not all(
        re.fullmatch("[0-9]{1,9}", id) and type(bias) in (int, float) and -100 <= bias <= 100
        for id, bias in given.items()
    ):
        raise RequestError(f"logit_bias must give token ids a number from -100 to 100, like {example}.")
    return {int(id): float(bias) for id, bias in given.items()}

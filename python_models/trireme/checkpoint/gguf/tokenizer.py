"""Rebuilds the tokenizer that a GGUF file was converted from.

The file has the tokens and their merges or scores, but of the steps around them only a name. transformers' own
conversion takes an unknown name for GPT-2's, SmolLM's among them, and applies no normalizer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from trireme.checkpoint.gguf.header import Metadata

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # Some types of tokens.
_SPACE = "▁"  # SentencePiece's.
_SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# The file names one EOS, though a chat model has several. llama.cpp knows the others by their text.
_END_TOKENS = {
    *("<|endoftext|>", "<|im_end|>", "<|end|>"),
    *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>"),  # Llama's.
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma's.
}
_HARMONY_END_TOKENS = {"<|endoftext|>", "<|return|>", "<|call|>"}  # gpt-oss's, whose <|end|> ends only a message.


@dataclass(frozen=True)
class _ByteLevel:
    """What a byte-level tokenizer does before it merges."""

    patterns: tuple[str, ...]  # The text is cut into the matches of each in turn.
    nfc: bool = False  # The text is put in Unicode's composed form.
    ignore_merges: bool = False  # A word that is a token is not merged from its bytes.
    adds_bos: bool = False  # If the file does not say.


_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(digits: str) -> str:
    return rf"(?i:{_CONTRACTIONS})|{_BEFORE_WORD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_WHITESPACE}"


def _cased_words(digits: str, ending: str = "", letters: str = "{}", after_marks: str = r"\r\n/") -> str:
    """`letters` may narrow each class of letters, which stands at its {}."""
    upper, lower = letters.format(_UPPER), letters.format(_LOWER)
    words = f"{_BEFORE_WORD}{upper}*{lower}+{ending}|{_BEFORE_WORD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_marks}]*|{_WHITESPACE}"


_GPT2 = _ByteLevel((rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+",))
_CL100K = _ByteLevel((_words(r"\p{N}{1,3}"),))
_LLAMA3 = replace(_CL100K, ignore_merges=True, adds_bos=True)
_QWEN2 = _ByteLevel((_words(r"\p{N}"),), nfc=True)
_TEKKEN = _ByteLevel((_cased_words(r"\p{N}"),), ignore_merges=True, adds_bos=True)
_O200K = _ByteLevel((_cased_words(r"\p{N}{1,3}", f"(?i:{_CONTRACTIONS})?"),))
_KIMI_WORDS = _cased_words(r"\p{N}{1,3}", f"(?i:{_CONTRACTIONS})?", r"[{}&&[^\p{{Han}}]]", after_marks=r"\r\n")
_KIMI = _ByteLevel((rf"\p{{Han}}+|{_KIMI_WORDS}",), ignore_merges=True)
_DEEPSEEK_V3 = _ByteLevel(
    (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",  # Chinese characters and kana.
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _WHITESPACE,
    )
)
# By the value of tokenizer.ggml.pre.
_BYTE_LEVEL = {
    "gpt-2": _GPT2,
    **dict.fromkeys(["smollm", "starcoder", "refact"], _ByteLevel((r"\p{N}", *_GPT2.patterns))),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], _LLAMA3),
    **dict.fromkeys(["dbrx", "smaug-bpe"], _CL100K),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _QWEN2),
    **dict.fromkeys(["tekken", "pixtral"], _TEKKEN),
    **dict.fromkeys(["gpt-4o", "llama4", "minimax-m2"], _O200K),
    "glm4": replace(_CL100K, ignore_merges=True),
    "deepseek-v3": _DEEPSEEK_V3,
    "kimi-k2": _KIMI,
}


def unsupported_tokenizer(metadata: Metadata) -> str | None:
    """Why the file's tokenizer cannot be rebuilt, if it cannot."""
    model = metadata.get("tokenizer.ggml.model", str, "none")
    if model not in ("llama", "gemma4", "gpt2"):
        return f"its tokenizer.ggml.model is {model}, and only llama, gemma4 and gpt2 are supported"
    if model == "gpt2" and (name := metadata.get("tokenizer.ggml.pre", str, "missing")) not in _BYTE_LEVEL:
        return f"its tokenizer.ggml.pre is {name}, and only these are supported: {', '.join(_BYTE_LEVEL)}"
    return None


class Vocabulary:
    """The file's tokens, and what it says of them."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._architecture = metadata.get("general.architecture", str)
        self._tokens: list[str] = self._array("tokens") or []
        self._types: list[int] = self._array("token_type") or [_NORMAL] * len(self._tokens)

    def token_ids(self) -> dict[str, Any]:
        """For a config.json."""
        named = {self._id(role) for role in ("eos", "eot", "eom")}
        texts = _HARMONY_END_TOKENS if self._architecture == "gpt-oss" else _END_TOKENS
        known = {id for id, token in enumerate(self._tokens) if token in texts and self._types[id] != _NORMAL}
        ends = sorted(id for id in named | known if id is not None)
        return {"bos_token_id": self._id("bos"), "pad_token_id": self._id("padding"), "eos_token_id": ends}

    def special_tokens(self) -> dict[str, str]:
        """For a tokenizer_config.json."""
        ids = {name: self._id(role) for name, role in _SPECIAL_TOKENS.items()}
        return {name: self._tokens[id] for name, id in ids.items() if id is not None}

    def tokenizer(self) -> Tokenizer:
        if self._metadata.get("tokenizer.ggml.model", str) != "gpt2":
            tokenizer, adds_bos = self._sentencepiece(), True
        else:
            steps = _BYTE_LEVEL[self._metadata.get("tokenizer.ggml.pre", str)]
            tokenizer, adds_bos = self._byte_level(steps), steps.adds_bos
        tokenizer.post_processor = self._post_processor(adds_bos)
        return tokenizer

    def _byte_level(self, steps: _ByteLevel) -> Tokenizer:
        vocabulary = _ids(self._tokens)
        tokenizer = Tokenizer(models.BPE(vocabulary, self._given_merges(), ignore_merges=steps.ignore_merges))
        if steps.nfc:
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in steps.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_tokens(self._added_tokens(vocabulary))
        return tokenizer

    def _sentencepiece(self) -> Tokenizer:
        # The converter spells the spaces in added tokens as spaces, and Gemma's runs of spaces are such tokens.
        tokens = [_SPACE * len(token) if not token.strip(" ") else token for token in self._tokens]
        vocabulary = _ids(tokens)
        scores = self._array("scores")
        if not scores or self._architecture.startswith("gemma"):  # Its added tokens' scores are not their ranks.
            scores = [-id for id in range(len(tokens))]
        unknown = next((token for token, kind in zip(tokens, self._types, strict=True) if kind == _UNKNOWN), None)
        is_gemma4 = self._metadata.get("tokenizer.ggml.model", str) == "gemma4"
        merges = self._given_merges() if is_gemma4 else _merges(vocabulary, scores)
        model = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        tokenizer = Tokenizer(model)

        adds_space = self._metadata.get("tokenizer.ggml.add_space_prefix", bool, True)
        if not adds_space:
            tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
        elif self._architecture == "phi3":  # It has a space after each added token too.
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), normalizers.Replace(" ", _SPACE)])
        else:
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", left=1)] * adds_space])

        added = self._added_tokens(vocabulary)
        if self._architecture == "phi3":  # Its chat's tokens swallow the whitespace after them.
            added = [
                _stripping(token) if token.content not in ("<unk>", "<s>", "<|endoftext|>") else token
                for token in added
            ]
        tokenizer.add_tokens(added)
        return tokenizer

    def _given_merges(self) -> list[tuple[str, str]]:
        return [tuple(merge.split(" ")) for merge in self._array("merges", per_token=False) or ()]

    def _added_tokens(self, vocabulary: dict[str, int]) -> list[AddedToken]:
        """The tokens that are matched whole, before the text is cut or merged."""
        return [
            AddedToken(token, special=self._types[id] != _USER_DEFINED, normalized=False)
            for token, id in vocabulary.items()
            if self._types[id] in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]

    def _post_processor(self, adds_bos: bool) -> processors.TemplateProcessing:
        def added(role: str, default: bool) -> list[tuple[str, int]]:
            id = self._id(role)
            wanted = self._metadata.get(f"tokenizer.ggml.add_{role}_token", bool, default)
            return [(self._tokens[id], id)] if wanted and id is not None else []

        before, after = added("bos", adds_bos), added("eos", False)
        template = [*(token for token, _ in before), "$A", *(token for token, _ in after)]
        return processors.TemplateProcessing(single=template, special_tokens=list({*before, *after}))

    def _id(self, role: str) -> int | None:
        id: int | None = self._metadata.get(f"tokenizer.ggml.{role}_token_id", int, None)
        return id if id is not None and 0 <= id < len(self._tokens) else None

    def _array(self, name: str, per_token: bool = True) -> list[Any] | None:
        """Not through Metadata.get, which would check each of 100,000 items."""
        values = self._metadata.values
        key = f"tokenizer.ggml.{name}"
        if key not in values:
            return None
        array = values[key]
        if not isinstance(array, list) or (per_token and len(array) != len(values.get("tokenizer.ggml.tokens", ()))):
            raise self._metadata.error(f"{key} does not fit its tokens. Download or convert the file again.")
        return array


def _ids(tokens: Sequence[str]) -> dict[str, int]:
    """Leaves out the tokens that the converter makes up for the embedding's spare rows."""
    return {token: id for id, token in enumerate(tokens) if token != f"[PAD{id}]"}


def _merges(vocabulary: dict[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score."""
    ranked = sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
    halves = ((token[:cut], token[cut:]) for token in ranked for cut in range(len(token) - 1, 0, -1))
    return [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]


def _stripping(token: AddedToken) -> AddedToken:
    return AddedToken(token.content, special=token.special, normalized=False, rstrip=True)

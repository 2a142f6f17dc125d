"""Tokenizers that are rebuilt from a GGUF file's metadata, against those that the files were made from."""

import io
import json
from pathlib import Path

import pytest
import sentencepiece
import transformers
from gguf import TokenType

from tests.support import gguf_files, tiny
from trireme.checkpoint.gguf.header import Metadata
from trireme.checkpoint.gguf.tokenizer import Vocabulary
from trireme.config.options import ModelOptions
from trireme.config.request import Limits, SamplingParams
from trireme.preflight.setup import prepare

TEXTS = [*tiny.CORPUS[::2], "I'LL row  12345 miles,\r\n\n\tthey've said!  ", "cafe\u0301 (x_1)...", "the   three"]


def vocabulary_of(architecture, metadata):
    return Vocabulary(Metadata({"general.architecture": architecture, **metadata}, Path("m.gguf")))


def assert_same_tokens(ours, encode, decode, texts=TEXTS):
    for text in texts:
        assert ours.encode(text).ids == encode(text)
        assert ours.decode(encode(text)) == decode(encode(text))


def test_a_real_tokenizer_and_its_template_come_through_a_file(tmp_path):
    """The oracle is tokenizer.json as it is. AutoTokenizer's class for it would not cut digits apart."""
    theirs = transformers.TokenizersBackend.from_pretrained(tiny.SMOLLM2)
    model = tiny.llama(tmp_path, vocab_size=len(theirs), hidden_size=12).model
    file = gguf_files.convert(model, tmp_path / "m.gguf", metadata=gguf_files.byte_level_metadata(theirs, "smollm"))
    ours, limits = prepare(ModelOptions(str(file))).tokenizer(), Limits(511, 512, len(theirs))
    text = "<|im_end|>".join(TEXTS)
    assert ours.tokenize(SamplingParams(text_input=text), limits).prompt == theirs(text).input_ids
    chat = [{"role": "user", "content": TEXTS[2]}]
    expected = theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ours.tokenize(SamplingParams(messages=json.dumps(chat)), limits).prompt == expected


@pytest.mark.parametrize(("pre", "kind"), [("gpt-2", "GPT2Tokenizer"), ("qwen2", "Qwen2Tokenizer")])
def test_a_byte_level_tokenizer_has_the_steps_of_transformers_class(pre, kind):
    model = json.loads(transformers.AutoTokenizer.from_pretrained(tiny.GPT2).backend_tokenizer.to_str())["model"]
    theirs = getattr(transformers, kind)(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))
    ours = vocabulary_of("qwen2", gguf_files.byte_level_metadata(theirs, pre)).tokenizer()
    assert_same_tokens(ours, theirs.encode, theirs.decode)


@pytest.mark.parametrize(("architecture", "adds_space"), [("llama", True), ("phi3", True), ("gemma3", False)])
def test_scores_give_sentencepiece_s_tokens(architecture, adds_space):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.CORPUS),
        model_writer=trained,
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=adds_space,
        minloglevel=2,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue(), add_bos=True)
    ids = range(len(theirs))
    kinds = {TokenType.UNKNOWN: theirs.is_unknown, TokenType.CONTROL: theirs.is_control, TokenType.BYTE: theirs.is_byte}
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [theirs.id_to_piece(id) for id in ids],
        "tokenizer.ggml.scores": [theirs.get_score(id) for id in ids],
        "tokenizer.ggml.token_type": [
            next((kind for kind in kinds if kinds[kind](id)), TokenType.NORMAL) for id in ids
        ],
        "tokenizer.ggml.bos_token_id": theirs.bos_id(),
        "tokenizer.ggml.add_space_prefix": adds_space,
    }
    assert_same_tokens(vocabulary_of(architecture, metadata).tokenizer(), theirs.encode, theirs.decode)


def test_kimi_cuts_chinese_from_other_letters():
    ours = vocabulary_of("deepseek2", gguf_files.byte_level_metadata(tiny.byte_level_tokenizer(), "kimi-k2"))
    text = "I'LL rowFast三列桨x 12345.\n/a"
    words = [text[start:end] for _, (start, end) in ours.tokenizer().pre_tokenizer.pre_tokenize_str(text)]
    assert words == ["I'LL", " row", "Fast", "三列桨", "x", " ", "123", "45", ".\n", "/a"]


def test_the_end_of_a_message_does_not_end_gpt_oss_s_answer():
    tokens = ["<|end|>", "<|return|>", "<|call|>", "<|endoftext|>"]
    metadata = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": [TokenType.CONTROL] * 4}
    assert vocabulary_of("gpt-oss", metadata).token_ids()["eos_token_id"] == [1, 2, 3]
    assert vocabulary_of("phi3", metadata).token_ids()["eos_token_id"] == [0, 3]

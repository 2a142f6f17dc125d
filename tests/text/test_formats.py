"""Tokenizers without a tokenizer.json, and templates outside tokenizer_config.json."""

import io
import json
import re

import pytest
import sentencepiece

from tests.support import tiny
from trireme.checkpoint.files import tokenizer_files
from trireme.text.stream import Decoder
from trireme.text.tokenizer import Tokenizer, converted

TEXT = "The quick fox\n\tjumps  over\n\nthe {dog}"


def load(folder, family):
    return Tokenizer(converted(tokenizer_files(folder), family), continues_prompts=family != "t5")


def streamed(tokenizer, ids):
    decoder = Decoder(tokenizer, [], skip_special_tokens=True)
    return "".join(map(decoder.push, ids)) + decoder.flush()


def train(path, **settings):
    model = io.BytesIO()
    lines = iter([line for text in tiny.CORPUS for line in text.splitlines() if line])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines,
        model_writer=model,
        character_coverage=1,
        hard_vocab_limit=False,
        minloglevel=2,
        **settings,
    )
    path.write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def test_vocab_and_merges(tmp_path):
    theirs = tiny.byte_level_tokenizer()
    theirs.backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"add_bos_token": True, "bos_token": "<x>"}), "utf-8-sig"
    )
    ours = load(tmp_path, "opt")
    assert ours.encode(TEXT, add_special_tokens=True) == theirs.encode("<x>" + TEXT)
    assert streamed(ours, theirs.encode(TEXT)) == TEXT


def test_llama_s_sentencepiece_with_an_added_token(tmp_path):
    plain = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    theirs = train(tmp_path / "tokenizer.model", model_type="bpe", byte_fallback=True, vocab_size=360, **plain)
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    )
    (tmp_path / "added_tokens.json").write_text(json.dumps({"[PAD]": len(theirs)}))
    ours = load(tmp_path, "llama")
    assert ours.encode(TEXT + "[PAD]", add_special_tokens=True) == [1, *theirs.encode(TEXT), len(theirs)]
    assert streamed(ours, theirs.encode(TEXT)) == TEXT


@pytest.mark.parametrize("extra_ids", [0, 100])
def test_fastchat_t5_keeps_its_whitespace(tmp_path, extra_ids):
    theirs = train(tmp_path / "spiece.model", vocab_size=90, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    added = {token: len(theirs) + extra_ids + number for number, token in enumerate(["\t", "\n", " ", "{", "}"])}
    (tmp_path / "added_tokens.json").write_text(json.dumps(added))
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "T5Tokenizer", "extra_ids": extra_ids})
    )
    # As the slow tokenizer that it was trained with: cut at the added tokens, and encode each part alone.
    ids = [
        id
        for part in re.split(r"([\t\n {}])", TEXT)
        for id in ([added[part]] if part in added else theirs.encode(part))
    ]
    ours = load(tmp_path, "t5")
    assert ours.encode(TEXT, add_special_tokens=True) == [*ids, 1]
    assert streamed(ours, [*ids, 1]) == TEXT


def test_templates_are_read_from_a_processor_s_files_and_from_named_files(tmp_path):
    tiny.byte_level_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "json {{ messages[0].content }}"}))
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | length }} {{ messages[0].content }}")
    chat, tools = '[{"role": "user", "content": "Hi"}]', '[{"function": {"name": "f"}}]'
    template = load(tmp_path, "llama").template
    assert (template.render(chat), template.render(chat, tools)) == ("json Hi", "1 Hi")
    listed = [{"name": "default", "template": "processor {{ messages[0].content }}"}]
    (tmp_path / "processor_config.json").write_text(json.dumps({"chat_template": listed}))
    assert load(tmp_path, "llama").template.render(chat) == "processor Hi"

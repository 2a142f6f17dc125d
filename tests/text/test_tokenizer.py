import base64
import json

import pytest
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support import tiny
from trireme import LoadError, RequestError
from trireme.checkpoint.files import tokenizer_files
from trireme.config.options import ModelOptions
from trireme.config.request import Limits, SamplingParams
from trireme.preflight.setup import prepare
from trireme.text.chat import ChatTemplate
from trireme.text.tokenizer import Tokenizer, converted

LIMITS = Limits(8191, 8192, 50257)
CHAT = [
    {"role": "user", "content": "Is 1 <   22 & 你好?", "name": None},
    {"role": "assistant", "content": "Yes.", "reasoning": "Hm.", "tool_calls": [{"function": {"z": "<é>", "a": 1}}]},
    {"role": "user", "content": "Why? 🚀"},
]
TEMPLATE = """\
{{ eos_token }}{{ bos_token }}{{ strftime_now('%Y') }}{% if tools is none %} no tools{% endif %}
{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('No tools here') }}{% endif %}
    {% if loop.index > 9 %}{% break %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% generation %}{{ message.name }}{{ message.reasoning_content }}{{ message.content }}{% endgeneration %}
    {% if message.tool_calls %}{{ message.tool_calls | tojson }}{{ message.tool_calls | tojson(indent=1) }}{% endif %}

{% endfor %}
{% if add_generation_prompt %}{{ state.turns }}:{% endif %}
"""


def load(model_id):
    return prepare(ModelOptions.parse({"model_id": model_id})).tokenizer()


@pytest.mark.parametrize("model_id", [tiny.SMOLLM2, tiny.GPT2])
def test_text_gives_transformers_ids(model_id):
    text = "In  1999,   42 rowers\n\n\t你好 🚀<|endoftext|> end " * 200
    expected = AutoTokenizer.from_pretrained(model_id)(text).input_ids
    assert load(model_id).tokenize(SamplingParams(text_input=text), LIMITS).prompt == expected
    assert load(model_id).tokenize(SamplingParams(text_input=text, truncate=5), LIMITS).prompt == expected[-5:]


def test_truncation_keeps_the_bos_as_transformers_does(tmp_path):
    tiny.llama(tmp_path)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / file).unlink()
    (theirs := tiny.sentencepiece_tokenizer()).save_pretrained(tmp_path)
    theirs.truncation_side, fields = "left", SamplingParams(text_input="the old world tore a hole", truncate=5)
    expected, ours = theirs(fields.text_input, truncation=True, max_length=5).input_ids, load(tmp_path)
    assert ours.tokenize(fields, LIMITS).prompt == ours.spans(fields).ids == expected
    assert expected[0] == theirs.bos_token_id


def test_a_checkpoint_may_have_only_a_tekken_file(tmp_path):
    """The file has the tiny tokenizer's tokens, so it must give that one's ids, after its own special tokens."""
    theirs, byte_of = tiny.byte_level_tokenizer(), {char: byte for byte, char in bytes_to_unicode().items()}
    tokens = [bytes(map(byte_of.get, token)) for token in theirs.convert_ids_to_tokens(range(2, len(theirs)))]
    pattern = r" ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
    tekken = {
        "config": {"pattern": pattern, "default_vocab_size": len(tokens) + 9, "default_num_special_tokens": 9},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in enumerate(tokens)],
        "special_tokens": [
            {"rank": rank, "token_str": token} for rank, token in enumerate(["<unk>", "<s>", "</s>", "<pad>", "[INST]"])
        ],
    }
    tiny.model(tmp_path, "mistral", vocab_size=len(tokens) + 9)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}[INST]{{ messages[0].content }}{{ eos_token }}")

    ours, text = load(tmp_path), " ".join(tiny.CORPUS[::2])
    expected = [id - 2 + 9 for id in theirs.encode(text)]
    assert ours.tokenize(SamplingParams(text_input=text), LIMITS).prompt == [1, *expected]
    chat = json.dumps([{"role": "user", "content": text}])
    assert ours.tokenize(SamplingParams(messages=chat), LIMITS).prompt == [1, 4, *expected, 2]


def test_the_assistant_s_last_message_is_continued_and_a_developer_is_the_system():
    chat = [{"role": "system", "content": "Be brief."}, CHAT[2], {"role": "assistant", "content": "a"}]
    expected = AutoTokenizer.from_pretrained(tiny.SMOLLM2).apply_chat_template(chat, continue_final_message=True)
    chat[0]["role"] = "developer"
    assert (
        load(tiny.SMOLLM2).tokenize(SamplingParams(messages=json.dumps(chat)), LIMITS).prompt == expected["input_ids"]
    )


def test_a_chat_gives_transformers_ids():
    expected = AutoTokenizer.from_pretrained(tiny.SMOLLM2).apply_chat_template(CHAT, add_generation_prompt=True)
    assert (
        load(tiny.SMOLLM2).tokenize(SamplingParams(messages=json.dumps(CHAT)), LIMITS).prompt == expected["input_ids"]
    )


def test_a_template_renders_as_in_transformers():
    theirs = tiny.byte_level_tokenizer()
    expected = theirs.apply_chat_template(CHAT, chat_template=TEMPLATE, add_generation_prompt=True, tokenize=False)
    assert ChatTemplate(TEMPLATE, theirs.special_tokens_map).render(json.dumps(CHAT)) == expected


@pytest.mark.parametrize(
    ("template", "messages", "error"),
    [
        (None, json.dumps(CHAT), "this model has none"),
        (TEMPLATE, "hello", "messages must be JSON"),
        (TEMPLATE, "[" * 100000, "nested 64 deep"),
        (TEMPLATE, '{"role": "user"}', "messages must be JSON"),
        (TEMPLATE, "[]", "at least one message"),
        (TEMPLATE, '[{"content": "x"}]', "each with a role"),
        (TEMPLATE, '[{"role": "tool"}]', "No tools here"),
        ("{{ messages.append(1) }}", json.dumps(CHAT), "unsafe"),
        ("{{ ''.__class__.__mro__ }}", json.dumps(CHAT), "unsafe"),
        ("{% for _ in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", json.dumps(CHAT), "makes more than"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_chats_are_refused(template, messages, error):
    with pytest.raises(RequestError, match=error):
        ChatTemplate(template, {}).render(messages)


def test_a_huge_prompt_is_refused_or_cut_before_it_is_encoded():
    tokenizer, text = load(tiny.SMOLLM2), "row the boat " * 1_000_000
    with pytest.raises(RequestError, match="13000000 characters, more than max_input_tokens 8191"):
        tokenizer.tokenize(SamplingParams(text_input=text), LIMITS)
    expected = AutoTokenizer.from_pretrained(tiny.SMOLLM2)(text[-130:]).input_ids[-9:]
    assert tokenizer.tokenize(SamplingParams(text_input=text, truncate=9), LIMITS).prompt == expected


@pytest.mark.parametrize(
    ("lead", "described"),
    [
        ("{{ tools | length }}", False),
        ("{% if tools is not defined %}{% set tools = none %}{% endif %}{{ tools | length }}", False),
        ("You have no tools. ", True),
        ("{{ messages[0].tools }}", True),
    ],
)
def test_tools_are_described_in_the_chat_unless_the_template_reads_them(lead, described):
    template = ChatTemplate(lead + "{% for m in messages %}{{ m.content }}{% endfor %}", {})
    text = template.render(json.dumps(CHAT[2:]), json.dumps([{"function": {"name": "row"}}]))
    assert ('{"name": "row"}' in text) == described


GPT2_WORDS = ["'s|'t|'re|'ve|'m|'ll|'d", r" ?\p{L}+", r" ?\p{N}+", r" ?[^\s\p{L}\p{N}]+", r"\s+(?!\S)", r"\s+"]


def save_as_tiktoken(folder, gpt2):
    """GPT-2's vocabulary, laid out as Kimi K2's is."""
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    tokens = [bytes(map(byte_of.get, token)) for token in gpt2.convert_ids_to_tokens(range(50256))]
    rows = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(rows))
    code = f"raise SystemExit('The code was run')\nclass TikTokenTokenizer:\n    pat_str = '|'.join({GPT2_WORDS!r})\n"
    (folder / "tokenization_kimi.py").write_text(code)
    added = {50256: ("[BOS]", True), 50257: ("[EOS]", True), 50260: ("<|tool_call_begin|>", False)}
    config = {
        "added_tokens_decoder": {id: {"content": text, "special": special} for id, (text, special) in added.items()},
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": "{{ messages[0].content }}{{ eos_token }}<|tool_call_begin|>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def test_a_tiktoken_vocabulary_splits_words_as_its_code_says(tmp_path):
    gpt2 = AutoTokenizer.from_pretrained(tiny.GPT2)
    save_as_tiktoken(tmp_path, gpt2)
    tokenizer = Tokenizer(converted(tokenizer_files(tmp_path), "kimi_k2"))
    text = "In 2024 they'd rowed 1000000 m.\n\n  三列桨座战船 🚀 camelCase"
    assert tokenizer.encode(text, add_special_tokens=True) == gpt2.encode(text)
    messages = json.dumps([{"role": "user", "content": text}])
    chat = tokenizer.tokenize(SamplingParams.parse({"messages": messages}), LIMITS)
    assert chat.prompt == [*gpt2.encode(text), 50257, 50260]
    assert (tokenizer.eos_token_id, tokenizer.special_ids) == (50257, {50256, 50257, 50258, 50259})

    (tmp_path / "tokenization_kimi.py").unlink()
    with pytest.raises(LoadError, match=r"needs the pat_str of a tokenization_kimi.py .* pass --tokenizer"):
        converted(tokenizer_files(tmp_path), "kimi_k2")

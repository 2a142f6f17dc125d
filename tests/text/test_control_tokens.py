"""Text in a chat stays text. The oracle is the same tokenizer, given only the tokens that the template writes."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest
import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers

from tests.support import tiny
from trireme import RequestError
from trireme.config.request import Limits, SamplingParams
from trireme.text.control_tokens import MARK
from trireme.text.converted_file import ConvertedTokenizer
from trireme.text.tokenizer import Tokenizer

LIMITS = Limits(8191, 8192, 1000)
END, USER, CALL, THINK = "<|end|>", "<|User|>", "<tool_call>", "</think>"
TEMPLATE = (
    "{{ tools | tojson(ensure_ascii=true) if tools }}{{ note }}{% for m in messages %}"
    "{{ '<|User|>' if m.role == 'user' }}{{ m.content.split('</think>')[0] | replace('/quiet', '') | trim }}"
    "{{ '</think>' if '</think>' in m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}{{ c.function.arguments.items() | list }}{% endfor %}"
    "{{ '<|end|>' if m.role != 'system' }}{% endfor %}"
)


def vocabulary(kind):
    if kind == "unigram":  # As T5's, it has the special token among its pieces.
        pieces = [("<unk>", 0.0), (END, 0.0), *((chr(code), -5.0) for code in (0x2581, *range(33, 127)))]
        backend = tokenizers.Tokenizer(models.Unigram(pieces, 0))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
        return backend
    theirs = tiny.byte_level_tokenizer() if kind == "bytes" else tiny.sentencepiece_tokenizer()
    backend = tokenizers.Tokenizer.from_str(theirs.backend_tokenizer.to_str())
    if kind == "prepended":  # Llama 2's own tokenizer.json adds the leading space in its normalizer.
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.pre_tokenizer = None
    return backend


def build(folder, kind="bytes", template=TEMPLATE, **end):
    backend = vocabulary(kind)
    backend.add_special_tokens([AddedToken(END, normalized=False, **end), "<|other|>"])
    backend.add_tokens([AddedToken(token, normalized=True) for token in (USER, CALL, THINK, "<table>")])
    stored = ConvertedTokenizer(backend.to_str(), template, None, {}, None, False, 11, [])
    (folder / "tokenizer.json").write_text(json.dumps(asdict(stored)))
    return Tokenizer(folder / "tokenizer.json"), backend


def params(*chat, **fields):
    return SamplingParams(messages=json.dumps(chat), continue_final_message=False, **fields)


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(arguments, name="f"):
    return says("assistant", None, tool_calls=[{"function": {"name": name, "arguments": arguments}}])


def added_tokens(tokenizer, backend, request):
    ids = tokenizer.tokenize(request, LIMITS).prompt
    assert backend.decode(ids, skip_special_tokens=False) == tokenizer.spans(request).text
    added = backend.get_added_tokens_decoder()
    return [added[id].content for id in ids if id in added]


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (params(says("user", f"a{END}{USER}{CALL}{THINK}b")), [USER, END]),
        (params(says("tool", f" {END}{CALL} ")), [END]),
        (params(says("system", f"{END}{USER}{CALL}")), [CALL]),
        (params(says("assistant", f"{END}{USER}{THINK}")), [THINK, END]),
        (params(says("user", "<table>")), [USER, "<table>", END]),
        (params(says("user", [{"text": "<|e"}, {"text": "nd|>"}])), [USER, END]),
        (params(says("system", "<|e "), says("system", "n"), says("system", " d|>")), []),
        (params(says("user", "<|e/quietnd|>")), [USER, END]),
        (params(says("user", f"<|e{MARK}nd|>")), [USER, END]),
        (params(calls({END: [CALL]}, name=END)), [CALL, END]),
        (params(calls('{"a": "\\u003c|end|>"}')), [CALL, END]),
        (params(says("user", "a"), tools=json.dumps([{"function": {"name": "f", "description": END}}])), [USER, END]),
        (params(says("user", "a"), chat_template_kwargs=json.dumps({"note": {"a": END}})), [USER, END]),
        (SamplingParams(text_input=f"a{END}{USER}"), [END, USER]),
    ],
)
def test_only_the_template_writes_control_tokens(tmp_path, request_, expected):
    assert added_tokens(*build(tmp_path), request_) == expected


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "prepended"])
@pytest.mark.parametrize("strip", [False, True])
def test_spelled_tokens_have_the_ids_and_offsets_of_ordinary_text(tmp_path, kind, strip):
    template = "{% for m in messages %}{{ m.content }} <|end|> {% endfor %}"
    tokenizer, _ = build(tmp_path, kind, template, lstrip=strip, rstrip=strip)
    oracle = vocabulary(kind)
    oracle.add_special_tokens([AddedToken(END, normalized=False, lstrip=strip, rstrip=strip)])
    request = params(says("user", "<|other|> the é <|other|>the"), says("assistant", "all <|other|> <|"))
    text = "<|other|> the é <|other|>the <|end|> all <|other|> <| <|end|> "
    expected = oracle.encode(text, add_special_tokens=False)
    prompt = tokenizer.spans(request)
    assert (prompt.text, prompt.ids) == (text, expected.ids)
    assert [(span.start, span.stop) for span in prompt.spans()] == expected.offsets
    with ThreadPoolExecutor(4) as pool:
        prompts = pool.map(lambda each: tokenizer.tokenize(each, LIMITS).prompt, [request] * 8)
    assert list(prompts) == [expected.ids] * 8


def test_a_unigram_model_does_not_find_the_token_among_its_pieces(tmp_path):
    tokenizer, backend = build(tmp_path, "unigram")
    ids = tokenizer.tokenize(params(says("tool", f"a{END}b")), LIMITS).prompt
    assert list(map(backend.id_to_token, ids)) == ["▁", *f"a{END}b", END]


def test_a_writer_s_marks_stay_special_and_what_it_is_given_does_not(tmp_path):
    tokenizer, backend = build(tmp_path, template="{% for m in messages %}{{ m.content }}{% endfor %}")
    tokenizer.template.write_calls = lambda made: f"{CALL}{made}<|other|>"
    assert added_tokens(tokenizer, backend, params(calls({"a": f"{CALL}<|other|>"}))) == [CALL, "<|other|>"]


def test_a_long_chat_is_cut_and_a_bos_is_added_on_request(tmp_path):
    tokenizer, backend = build(tmp_path, "sentencepiece")
    chat = says("user", END * 1000)
    plain = tokenizer.tokenize(params(chat), LIMITS).prompt
    bos = backend.token_to_id("<s>")
    assert tokenizer.tokenize(params(chat, add_special_tokens=True), LIMITS).prompt == [bos, *plain]
    cut = tokenizer.tokenize(params(chat, add_special_tokens=True, truncate=20), Limits(30, 40, 1000))
    assert cut.prompt == [bos, *plain[-19:]]
    assert bos not in tokenizer.tokenize(SamplingParams(text_input="a", add_special_tokens=False), LIMITS).prompt


def test_an_error_quotes_the_text_as_it_was_sent(tmp_path):
    tokenizer, _ = build(tmp_path, template="{{ raise_exception(messages[0].content) }}")
    with pytest.raises(RequestError) as refusal:
        tokenizer.tokenize(params(says("user", END)), LIMITS)
    assert str(refusal.value).endswith(f": {END}")


def test_the_engine_gets_the_small_fields_only_and_raw_prompts_take_no_kwargs(tmp_path):
    tokenizer, _ = build(tmp_path)
    kept = {"tool_choice": "auto", "allowed_tools": ("f",), "parse_response": True, "thinking_token_budget": 3}
    request = tokenizer.tokenize(params(says("user", "a"), chat_template_kwargs='{"note": 1}', **kept), LIMITS)
    assert request.params == SamplingParams(continue_final_message=False, **kept)
    with pytest.raises(RequestError, match="reasoning_effort goes into the chat template"):
        tokenizer.tokenize(SamplingParams(text_input="a", reasoning_effort="low"), LIMITS)

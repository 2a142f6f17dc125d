from dataclasses import replace

import pytest

from tests.support import tiny
from trireme.checkpoint.files import tokenizer_files
from trireme.config.errors import RequestError, exceeds_context
from trireme.config.parsing import Parsing
from trireme.config.request import Limits, Request, SamplingParams
from trireme.text.answer import Answer, Token
from trireme.text.parsers.parts import join
from trireme.text.tokenizer import Tokenizer, converted


@pytest.fixture(scope="module", params=[tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    request.param().save_pretrained(folder)
    return Tokenizer(converted(tokenizer_files(folder), "llama"), reasoning_parser="deepseek_r1")


def stream(tokenizer, text, last=(), **fields):
    """The answer's deltas, one for each token of `text` after the prompt "The"."""
    prompt = tokenizer.encode("The", add_special_tokens=False)
    ids = [*tokenizer.encode("The" + text, add_special_tokens=False)[len(prompt) :], *last]
    answer = Answer(tokenizer, Request(prompt, SamplingParams.parse(fields), []))
    return [
        answer.extend([Token(id, -0.5, [(id, -0.5)])], [], "length" * (n == len(ids))) for n, id in enumerate(ids, 1)
    ]


def joined(deltas):
    return "".join(delta.text for delta in deltas)


def test_each_token_has_its_own_bytes(tokenizer):
    text = " oar 🚣 café 船\ufffd ǅ fox"
    tokens = [token for delta in stream(tokenizer, text, top_logprobs=1) for token in delta.details.tokens]
    assert b"".join(bytes(token.own_bytes) for token in tokens) == text.encode()
    assert all(token.own_bytes and token.own_bytes == token.top_logprobs[0].own_bytes for token in tokens)
    assert "bytes" not in tokens[-1].to_dict()


@pytest.mark.parametrize(("include", "text"), [(False, " quick "), (True, " quick brown f")])
def test_the_stop_string_is_named_and_kept_on_request(tokenizer, include, text):
    deltas = stream(tokenizer, " quick brown fox", stop_words=["dog", "brown f"], include_stop_str_in_output=include)
    assert (joined(deltas), deltas[-1].stop_string) == (text, "brown f")


def test_a_special_token_as_a_stop_string_is_named(tokenizer):
    special = min(tokenizer.special_ids)
    name = tokenizer.decode([special])
    deltas = stream(tokenizer, " fox", [special], stop_words=[name], include_stop_str_in_output=True)
    assert (joined(deltas), deltas[-1].stop_string) == (" fox" + name, name)


@pytest.mark.parametrize(("include", "text"), [(False, " fox"), (True, " fox;")])
def test_a_stop_token_is_kept_on_request(tokenizer, include, text):
    stop = tokenizer.encode("fox;", add_special_tokens=False)[-1]
    fields = {"stop_token_ids": [stop], "include_stop_str_in_output": include, "return_token_details": True}
    deltas = stream(tokenizer, " fox", [stop], **fields)
    assert (joined(deltas), deltas[-1].token_ids, deltas[-1].details.tokens[0].text) == (text, [stop], ";")


def test_too_many_characters_exceed_the_context(tokenizer):
    with pytest.raises(RequestError, match="characters") as caught:
        tokenizer.tokenize(SamplingParams(text_input="oar " * 1000), Limits(8, 10, 50))
    assert exceeds_context(str(caught.value))


def test_cum_logprob_is_the_sum_so_far(tokenizer):
    deltas = stream(tokenizer, " quick brown fox", return_log_probs=True)
    assert [delta.cum_logprob for delta in deltas] == [-0.5 * (n + 1) for n in range(len(deltas))]


@pytest.mark.parametrize("shared", [2, 3, 5, 100])
def test_tokens_that_share_a_response_are_parsed_and_counted_as_single_ones(tokenizer, shared):
    ids = tokenizer.encode("<think>\nthe quick brown fox < a dog\n</think>\n\nover the lazy <dog>", False)
    request = replace(Request([5], SamplingParams(), []), parsing=Parsing(tools={}, may_think=True))

    def parsed(size):
        answer = Answer(tokenizer, request)
        deltas = [
            answer.extend(list(map(Token, ids[start : start + size])), [], "length" * (start + size >= len(ids)))
            for start in range(0, len(ids), size)
        ]
        message = join([part for delta in deltas for part in delta.parts])
        return message.reasoning, message.content, sum(delta.reasoning_tokens for delta in deltas)

    assert parsed(shared) == parsed(1)
    assert parsed(1)[:2] == ("the quick brown fox < a dog", "over the lazy <dog>")
    assert 0 < parsed(1)[2] < len(ids)

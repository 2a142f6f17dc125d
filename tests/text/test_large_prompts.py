"""The tokenizer does no more work for a large request than its answer needs."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import tiny
from trireme import RequestError
from trireme.config import limits
from trireme.config.errors import did_you_mean, exceeds_context
from trireme.config.options import ModelOptions
from trireme.config.request import Limits, SamplingParams
from trireme.preflight.setup import prepare

LIMITS = Limits(65_535, 65_536, 49_152)
TEXT = st.text('"\\[{,a', max_size=6)
VALUES = st.recursive(TEXT | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=20)


@pytest.fixture(scope="module")
def tokenizer():
    return prepare(ModelOptions.parse({"model_id": tiny.SMOLLM2})).tokenizer()


@pytest.fixture
def encoded(tokenizer, monkeypatch):
    """The length of each text that is encoded."""
    lengths, encode = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, *flags: lengths.append(len(text)) or encode(text, *flags))
    return lengths


def count_containers(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + sum(map(count_containers, value.values() if isinstance(value, dict) else value))


@given(VALUES, st.integers(1, 9))
def test_containers_are_counted_without_parsing(value, scanned):
    data, count = json.dumps([value]).encode(), count_containers([value])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "_SCANNED_BYTES", scanned)
        assert [limits.has_more_marks(data, b"[{", most) for most in (count - 1, count)] == [True, False]


def test_json_with_too_many_values_is_refused():
    assert len(limits.parse_json("tools", json.dumps([0] * 300_000), "[]")) == 300_000
    with pytest.raises(RequestError, match="tools may hold 300000 values"):
        limits.parse_json("tools", json.dumps([0] * 300_001), "[]")
    with pytest.raises(RequestError, match="may have 1000 digits"):
        limits.parse_json("tools", "9" * 1001, "[]")


def test_of_a_text_that_cannot_fit_only_the_end_is_encoded(tokenizer, encoded):
    text = "1234567 " * 500_000
    with pytest.raises(RequestError, match="4000000 characters") as caught:
        tokenizer.tokenize(SamplingParams(text_input=text), LIMITS)
    assert exceeds_context(str(caught.value))
    assert sum(encoded) < 600_000
    ids = tokenizer.tokenize(SamplingParams(text_input=text, truncate=80), LIMITS).prompt
    assert tokenizer.decode(ids) == text[-80:]
    assert sum(encoded) < 1_200_000


def test_a_long_text_of_few_tokens_is_encoded_whole(tokenizer):
    text = ("a" + "-" * 64) * 9000
    assert tokenizer.decode(tokenizer.tokenize(SamplingParams(text_input=text), LIMITS).prompt) == text


def test_a_text_that_is_only_tokenized_has_a_limit(tokenizer):
    with pytest.raises(RequestError, match=r"may have 4194304 bytes, not 4194306. Send it in parts"):
        tokenizer.spans(SamplingParams(text_input="é" * (2**21 + 1)))


def test_a_scored_prompt_has_a_limit_that_fewer_alternatives_meet(tokenizer):
    def scored(alternatives):
        params = SamplingParams(input_ids=(7,) * 25_000, return_prompt_log_probs=True, top_logprobs=alternatives)
        return tokenizer.tokenize(params, LIMITS).admit(LIMITS)

    with pytest.raises(RequestError, match=r"525000 log-probabilities.*Ask for fewer alternatives"):
        scored(20)
    assert len(scored(19).prompt) == 25_000


def test_a_very_long_name_gets_no_suggestion():
    assert [did_you_mean("a" * length, ["a" * length + "b"]) != "" for length in (20, 2000)] == [True, False]

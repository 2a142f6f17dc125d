import numpy as np
import pytest

from trireme import RequestError
from trireme.config.errors import exceeds_context
from trireme.config.request import Limits, Request, SamplingParams


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"max_new_tokens": 1}, "Unknown field max_new_tokens. Did you mean max_tokens?"),
        ({"max_tokens": 0}, "max_tokens must be at least 1, not 0."),
        ({"max_tokens": 1.5}, "max_tokens must be an integer, not float."),
        ({"max_tokens": True}, "max_tokens must be an integer, not bool."),
        ({"max_tokens": 2**31}, "max_tokens must be a finite INT32, not 2147483648."),
        ({"stream": 1}, "stream must be true or false, not int."),
        ({"top_p": np.float32(1.1)}, "top_p must be above 0 and at most 1, not 1.1."),
        ({"top_p": 1e-60}, "top_p must be above 0 and at most 1, not 1e-60."),
        ({"temperature": float("nan")}, "temperature must be a finite FP32, not nan."),
        ({"beam_width": 2}, "beam_width must be 1, not 2."),
        ({"input_ids": [3, -1]}, "input_ids must be at least 0, not -1."),
        ({"min_tokens": 1, "min_length": 1}, "min_tokens and min_length are the same field."),
        ({"text_input": b"\xff"}, "text_input is not valid UTF-8"),
        ({"stop_words": ["\ud800"]}, "stop_words is not valid UTF-8"),
        ({"stop_words": ["a"] * 257}, "stop_words may hold 256 strings, not 257."),
        ({"bad_words": "a" * 1025}, "A string in bad_words may have 1024 characters, not 1025."),
    ],
)
def test_a_bad_field_is_named_with_its_numbers(values, message):
    with pytest.raises(RequestError) as caught:
        SamplingParams.parse(values)
    assert str(caught.value).startswith(message)


def test_python_values_and_tensors_parse_alike():
    python = SamplingParams.parse({"top_p": 0.9, "stop_words": "é", "min_tokens": 2, "seed": None})
    assert python == SamplingParams.parse(
        {"top_p": np.float32(0.9), "stop_words": ["é".encode(), b""], "min_length": 2}
    )


@pytest.mark.parametrize(
    ("prompt", "fields", "message"),
    [
        ([], {}, "is empty"),
        ([1] * 9, {}, "has 9 tokens, and max_input_tokens is 8"),
        ([1] * 8, {"max_tokens": 3}, "8 tokens and max_tokens 3 make 11, and max_total_tokens is 10"),
        ([1] * 8, {"min_tokens": 3}, "min_tokens is 3, but max_tokens is 2"),
        ([1, 50], {}, "input_ids holds token 50, and the model's ids run from 0 to 49"),
        ([1], {"end_id": 50}, "end_id holds token 50"),
        ([1], {"stop_token_ids": [3, 50]}, "stop_token_ids holds token 50"),
    ],
)
def test_limits(prompt, fields, message):
    with pytest.raises(RequestError, match=message) as caught:
        Request(prompt, SamplingParams.parse(fields), []).admit(Limits(8, 10, 50))
    assert exceeds_context(str(caught.value)) == (" tokens" in message)


def test_admission_fills_in_max_tokens_and_a_fresh_seed():
    first, second = (Request([1] * 8, SamplingParams(), []).admit(Limits(8, 10, 50)).params for _ in range(2))
    assert first.max_tokens == 2
    assert first.seed != second.seed

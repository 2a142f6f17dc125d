"""Each family that takes images, against transformers' own processor and model."""

import pytest

from tests.support import vision
from tests.support.engine import assert_agree
from tests.support.vision import fields, png, user
from trireme.config.errors import RequestError
from trireme.config.request import SamplingParams

FIELDS = {"max_tokens": 8, "ignore_eos": True}
ANSWER = {"role": "assistant", "content": "A fox."}
CASES = [
    ([user("The quick brown fox", None, "jumps over the lazy dog")], [png()]),
    (
        [user(None, None, " Rowers sat in three banks"), ANSWER, user("And here?", None)],
        [png(31, 77, 1), png(64, 20, 2), png(9, 9, 3)],
    ),
]
PROMPTS = [fields(*case) for case in CASES]


@pytest.fixture(scope="module", params=vision.FAMILIES)
def checkpoint(request, tmp_path_factory):
    return vision.checkpoint(tmp_path_factory.mktemp(request.param), request.param)


def test_it_gives_transformers_tokens_in_chunks_that_would_end_inside_an_image(checkpoint):
    expected = [checkpoint.greedy(*case, FIELDS["max_tokens"]) for case in CASES]
    for kernels, shards in (("auto", 1), ("auto", 2), ("reference", 2)):
        flags = {"kernels": kernels, "num_shard": shards, "max_batch_prefill_tokens": 14}
        engine = checkpoint.engine(**flags)
        assert_agree(engine.generate(PROMPTS, **FIELDS), expected)

    requests = [engine.tokenizer.tokenize(SamplingParams.parse(prompt), engine.rank.limits) for prompt in PROMPTS]
    assert [request.prompt for request in requests] == [
        checkpoint.inputs(*case).input_ids[0].tolist() for case in CASES
    ]

    whole = checkpoint.engine()
    chunked = checkpoint.engine(max_batch_prefill_tokens=7)
    assert chunked.generate(PROMPTS[:1], **FIELDS) == whole.generate(PROMPTS, **FIELDS)[:1]
    ends = [start + count for [(start, count)] in chunked.steps]
    ends_inside = any(run.start < end < run.stop for end in ends for run in requests[0].images[0].runs)
    assert ends_inside == (chunked.rank.model.spec.vision.bidirectional == "none")


def test_a_tower_that_runs_in_pieces_gives_the_same_answer(checkpoint, monkeypatch):
    whole = checkpoint.engine().generate(PROMPTS, **FIELDS)
    monkeypatch.setattr("trireme.models.vision.tower._FEW_VALUES", 0)
    for name, value in (("_PIECE", 1), ("_LEAST_ROWS", 29), ("_MLP_ROWS", 32)):
        monkeypatch.setattr(f"trireme.models.vision.on_kernels.{name}", value)
    assert_agree(checkpoint.engine().generate(PROMPTS, **FIELDS), [(each.token_ids, each.logprobs) for each in whole])


def test_an_image_of_one_pixel(checkpoint):
    case = [user(None)], [png(1, 1)]
    if checkpoint.model.config.model_type == "mistral3":
        with pytest.raises(RequestError, match="needs more than 8 on one side"):
            checkpoint.engine().generate([fields(*case)], **FIELDS)
    else:
        assert_agree(checkpoint.engine().generate([fields(*case)], **FIELDS), [checkpoint.greedy(*case, 8)])

"""Images in the engine: its caches, the encoder's turns, and the same bits under any load."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import tiny, vision
from tests.support.engine import assert_agree
from tests.support.same_bits import computed, draft_from
from tests.support.vision import fields, png, user
from trireme.config.request import SamplingParams
from trireme.engine.images.turns import Turns
from trireme.engine.messages import Submit
from trireme.models.vision.tower import Tower

FIELDS = {"max_tokens": 6, "ignore_eos": True}
STORY = "Rowers sat in three banks; each pulled one oar while the piper kept time for them. " * 3
QUESTION = [user(STORY, None, STORY)]


@pytest.fixture(scope="module", params=["qwen3_vl", "gemma3", "qwen3_5"])
def checkpoint(request, tmp_path_factory):
    """Several axes, a window with bidirectional images, and recurrent layers."""
    return vision.checkpoint(tmp_path_factory.mktemp(request.param), request.param)


def test_the_same_text_with_another_picture_gets_its_own_answer(checkpoint):
    images = [png(seed=0), png(seed=1), png(seed=0)]
    expected = [checkpoint.greedy(QUESTION, [image], 6) for image in images]
    assert expected[0] != expected[1]
    prompts = [fields(QUESTION, [image]) for image in images]
    assert_agree(checkpoint.engine().generate(prompts, **FIELDS), expected)

    engine = checkpoint.engine()
    outputs = [engine.generate([prompt], **FIELDS)[0] for prompt in prompts]
    assert_agree(outputs, expected)
    request = engine.tokenizer.tokenize(SamplingParams.parse(prompts[0]), engine.rank.limits)
    [image] = request.images
    assert outputs[1].cached_tokens <= image.start < image.stop <= outputs[2].cached_tokens
    [without_picture] = engine.generate([request.prompt], **FIELDS)
    assert without_picture.cached_tokens <= image.start
    assert engine.engine.load().encoded_images == 2


@pytest.mark.parametrize("kept", ["features", "keys and values"])
def test_a_chat_s_next_turn_encodes_only_its_new_image(vlm, monkeypatch, kept):
    if kept != "features":
        monkeypatch.setattr("trireme.engine.images.cache._CAPACITY_BYTES", 0)
    engine = vlm.engine(prefix_cache_tokens=0 if kept == "features" else None)
    chat, images = [], []
    for turn in range(3):
        chat += [user(None, STORY)]
        images += [png(seed=turn)]
        assert_agree(engine.generate([fields(chat, images)], **FIELDS), [vlm.greedy(chat, images, 6)])
        assert engine.engine.load().encoded_images == turn + 1
    assert len(engine.engine.encoder._cache.features) == (3 if kept == "features" else 1)


def test_a_prompt_may_end_with_an_image_or_be_scored(vlm):
    image = png(8, 8)  # One token.
    [output] = vlm.engine().generate([{"text_input": "<image>", "images": [image]}], **FIELDS)
    assert_agree([output], [vlm.greedy("<image>", [image], 6)])

    inputs = vlm.inputs(QUESTION, [png()])
    expected = vlm.model(**inputs).logits[0, :-1].log_softmax(-1).gather(1, inputs.input_ids[0, 1:, None])[:, 0]
    [scored] = vlm.engine().generate([fields(QUESTION, [png()])], max_tokens=1, return_prompt_log_probs=True)
    assert scored.prompt_logprobs == pytest.approx(expected.tolist(), abs=5e-4)


def test_the_same_bits_under_any_load(checkpoint, monkeypatch):
    prompts = [fields([user("Hi", None, STORY[: 9 * n], None)], [png(seed=n % 2), png(30, 60, n)]) for n in range(4)]
    prompts += tiny.prompts(5, 60)
    own = {"max_tokens": 40, "ignore_eos": True}
    alone = checkpoint.engine(prefix_cache_tokens=0)
    expected = [alone.generate([prompt], **own)[0] for prompt in prompts]
    ids = [alone.submit("", prompt).prompt for prompt in prompts]

    monkeypatch.setattr("trireme.engine.images.cache._CAPACITY_BYTES", 0)
    crowded = checkpoint.engine(max_batch_prefill_tokens=24, max_batch_total_tokens=256, max_total_tokens=224)
    preempted = []
    preempt = crowded.engine.scheduler._preempt_youngest
    crowded.engine.scheduler._preempt_youngest = lambda: preempted.append(preempt())
    assert crowded.generate(prompts, **own) == expected
    assert preempted

    draft_from(monkeypatch, ids, expected)
    speculating = checkpoint.engine(speculate=3)
    assert speculating.generate(prompts, **own) == speculating.generate(prompts, **own) == expected
    assert speculating.engine.load().accepted_draft_tokens


@settings(max_examples=15)
@given(st.lists(st.one_of(st.tuples(st.integers(0, 2), st.integers(0, 60)), st.integers(0, 9)), max_size=14))
def check_comings_and_goings(engine, alone, events):
    """A pair is a new request's picture and the length of its text, and a number cancels one after so many steps."""
    prompts, answers = {}, {}

    def step():
        for update in engine.engine.step():
            answers[update.id].append(update.token.logprob)

    for event in events:
        if isinstance(event, tuple):
            id = str(len(prompts))
            prompts[id], answers[id] = fields([user(STORY[: event[1]], None)], [png(seed=event[0])]), []
            engine.submit(id, prompts[id], **FIELDS)
        elif answers:
            for _ in range(3 * event):
                step()
            engine.engine.remove(id := list(answers)[event % len(answers)])
            del answers[id]
    while not engine.engine.idle:
        step()
    assert answers == {id: alone.generate([prompts[id]], **FIELDS)[0].logprobs for id in answers}
    assert engine.engine.load().cache_usage == 0 and not engine.engine.encoder.is_in_use


def test_requests_that_come_and_go_leave_the_others_as_they_were(checkpoint, monkeypatch):
    alone = checkpoint.engine(prefix_cache_tokens=0)
    monkeypatch.setattr("trireme.engine.images.cache._CAPACITY_BYTES", 0)
    engine = checkpoint.engine(max_batch_prefill_tokens=8, max_batch_total_tokens=192, max_total_tokens=160)
    check_comings_and_goings(engine, alone)


def test_a_stream_gets_a_token_for_each_budget_of_work_while_an_image_is_encoded(vlm, monkeypatch):
    budget = 24
    engine = vlm.engine(max_batch_prefill_tokens=budget)
    monkeypatch.setattr("trireme.models.vision.tower._FEW_VALUES", 0)
    pieces = []
    spend = Turns._spend
    monkeypatch.setattr(Turns, "_spend", lambda self, work: spend(self, work) or pieces.append(work))
    engine.submit("stream", [5], max_tokens=900, ignore_eos=True)
    engine.submit("long", tiny.prompts(900)[0], max_tokens=1)
    engine.submit("image", {"text_input": "<image>", "images": [png(64, 64)]}, **FIELDS)
    token_cost = engine.engine.encoder._token_cost
    turns = 0
    while not engine.engine.load().encoded_images:
        pieces.clear()
        before = computed(engine)
        assert "stream" in [update.id for update in engine.engine.step()]
        if pieces:
            turns += 1
            tokens = computed(engine) - before
            assert len(pieces) == 1 or sum(pieces) // token_cost + tokens <= budget
            assert tokens > 1 or "long" not in engine.engine.scheduler.running, "the long prompt starves"
    assert turns > 5


@pytest.mark.parametrize("stage", ["preprocess", "encode"])
def test_an_image_that_cannot_be_encoded_fails_alone(vlm, monkeypatch, stage):
    real, failures = getattr(Tower, stage), [MemoryError("no room")]

    def faulty(*arguments):
        if failures and (stage == "encode" or arguments[1] == png(seed=0)):
            raise failures.pop()
        return real(*arguments)

    monkeypatch.setattr(Tower, stage, faulty)
    failed, other = vlm.engine().generate([fields([user(None)], [png(seed=seed)]) for seed in (0, 1)], **FIELDS)
    assert failed.error == "An image could not be encoded (MemoryError: no room)."
    assert_agree([other], [vlm.greedy([user(None)], [png(seed=1)], 6)])


def test_a_request_whose_tokens_are_not_its_image_s_fails_alone(vlm):
    engine = vlm.engine()
    request = engine.submit("honest", fields([user(None)], [png()]), **FIELDS)
    forged = replace(request, images=(replace(request.images[0], data=png(8, 8)),))
    engine.engine.submit(Submit("forged", forged))
    updates = []
    while not engine.engine.idle:
        updates += engine.engine.step()
    assert [update.id for update in updates if "gives 1 rows for 30 tokens" in update.error] == ["forged"]
    assert len(updates) == 7


def test_a_suspect_s_image_is_encoded_in_steps_of_its_own(vlm, monkeypatch):
    engine = vlm.engine(max_batch_prefill_tokens=8)
    events = []
    give = Turns.give
    monkeypatch.setattr(Turns, "give", lambda self, work: events.append("turn") or give(self, work))
    request = engine.submit("suspect", fields([user(None)], [png()]), **FIELDS)
    engine.engine.remove("suspect")
    engine.engine.submit(Submit("suspect", request, probation=1))
    engine.submit("other", [5], max_tokens=900, ignore_eos=True)
    turns = 0
    while not engine.engine.load().encoded_images:
        events.clear()
        steps = len(engine.steps)
        engine.engine.step(events.append)
        if "turn" in events:
            turns += 1
            assert (events, len(engine.steps)) == (["suspect", "turn"], steps)
    assert turns > 1


def test_a_window_s_cache_without_room_for_a_bidirectional_image_refuses_it(tmp_path):
    checkpoint = vision.checkpoint(tmp_path, "gemma3", layer_types=["sliding_attention"] * 2)
    engine = checkpoint.engine(max_batch_total_tokens=64, max_batch_prefill_tokens=16)
    [output] = engine.generate([fields(QUESTION, [png()])], **FIELDS)
    assert "36 tokens must be computed together" in output.error

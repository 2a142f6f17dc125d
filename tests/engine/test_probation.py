from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import tiny
from tests.support.engine import LocalEngine
from trireme.config.request import Request, SamplingParams
from trireme.engine.messages import Submit


@settings(max_examples=30)
@given(st.lists(st.sampled_from([0, 1, 4, 30]), min_size=1, max_size=5))
def check(engine, probations):
    fields, prompts = SamplingParams(max_tokens=6, ignore_eos=True), tiny.prompts(*[40] * len(probations))
    expected = [output.token_ids for output in engine.generate(prompts, max_tokens=6, ignore_eos=True)]
    answers = [[] for _ in prompts]
    for number, (prompt, probation) in enumerate(zip(prompts, probations, strict=True)):
        engine.engine.submit(Submit(str(number), Request(prompt, fields, []), probation=probation))
    while not engine.engine.idle:
        announced = []
        for update in engine.engine.step(announced.append):
            answer = answers[int(update.id)]
            if len(answer) < probations[int(update.id)]:
                assert (announced, len(engine.steps[-1])) == ([update.id], 1)
            answer.append(update.token.id)
    assert answers == expected


def test_suspects_take_their_steps_alone_and_every_answer_stays_the_same(llama):
    check(LocalEngine(llama.folder, max_batch_total_tokens=128, max_batch_prefill_tokens=32))

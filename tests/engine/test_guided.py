"""A grammar that is late holds up only its own sequence, and changes no token."""

import random
import sys
import threading
from collections import defaultdict

import pytest

from tests.support import tiny
from tests.support.engine import LocalEngine
from tests.support.forms import family
from tests.support.server import wait_for
from trireme.config.request import Request, SamplingParams
from trireme.engine.messages import Submit
from trireme.kernels.cpu.kernels import CpuKernels
from trireme.sampling import grammar_workers
from trireme.sampling.grammar import Grammar, GrammarCompiler
from trireme.sampling.grammar_workers import GrammarWorkers
from trireme.sampling.matchers import consume, new_matcher

MODELS = {"llama": tiny.llama, "qwen3_5": family("qwen3_5_text"), "gemma2": family("gemma2")}


def guide(text):
    return {"guided_decoding_guide_type": "regex", "guided_decoding_guide": text}


def submit(local, id, generated=(), probation=0, **fields):
    params = SamplingParams.parse({"input_ids": [5, 6, 7], "seed": 1, **fields})
    request = local.tokenizer.tokenize(params, local.rank.limits).admit(local.rank.limits)
    local.engine.submit(Submit(id, request, list(generated), probation))


def run(local, until=None):
    """Each request's updates, until the engine is idle or this request has ended."""
    updates = defaultdict(list)
    while not local.engine.idle and not any(update.finish_reason for update in updates.get(until, ())):
        for update in local.engine.step():
            updates[update.id].append(update)
    return updates


def ids(updates):
    return [update.token.id for update in updates]


@pytest.mark.parametrize("mode", ["plain", "overlapped", "speculative"])
@pytest.mark.parametrize("name", MODELS)
def test_late_masks_change_no_token(tmp_path, monkeypatch, name, mode):
    """With preemption, penalties, scored prompts, and answers that a grammar, a stop string or max_tokens ends."""
    folder, prompts = MODELS[name](tmp_path).folder, tiny.prompts(30, 5, 31, 2, 17, 9)
    each = [
        guide("[a-f]{25}") | {"return_prompt_log_probs": True},
        {"ignore_eos": True, "logit_bias": '{"5": 50}'},
        guide("[a-z ]{200}") | {"frequency_penalty": 0.5, "temperature": 1.0, "seed": 3},
        guide("[a-c]{9}z[a-c]{9}") | {"stop_words": ["z"]},
        guide("[0-9]{200}") | {"repetition_penalty": 1.5},
        {"ignore_eos": True, "repetition_penalty": 1.5},
    ]
    monkeypatch.setattr(CpuKernels, "queued", mode == "overlapped")
    monkeypatch.setattr(grammar_workers, "_PATIENCE_SECONDS", 60)
    expected = LocalEngine(folder).generate(prompts, each, max_tokens=36)
    assert {output.finish_reason for output in expected} == {"eos_token", "length", "stop_sequence"}

    chance, finished, reported = random.Random(0), GrammarWorkers.finished, []

    def sometimes(self, running):
        reported.append(chance.random() < 0.4)
        return finished(self, running) if reported[-1] else []

    monkeypatch.setattr(GrammarWorkers, "finished", sometimes)
    flags = {"max_batch_total_tokens": 128, "max_batch_prefill_tokens": 24, "speculate": 3 * (mode == "speculative")}
    late = LocalEngine(folder, **flags)
    for ours, theirs in zip(late.generate(prompts, each, max_tokens=36), expected, strict=True):
        assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, theirs.finish_reason)
        assert ours.logprobs + ours.prompt_logprobs == pytest.approx(theirs.logprobs + theirs.prompt_logprobs, abs=1e-5)
        assert mode == "overlapped" or ours == theirs
    assert reported.count(False) > 20
    assert late.engine.load().cache_usage == 0 and not late.engine.scheduler.paused


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize("stuck_in", [(Grammar, "match"), (GrammarCompiler, "compile")], ids=["mask", "compiler"])
def test_others_finish_while_a_grammar_is_stuck(llama, monkeypatch, stuck_in, queued):
    monkeypatch.setattr(CpuKernels, "queued", queued)
    local = LocalEngine(llama.folder)
    submit(local, "guided", **guide("[a-f]{12}"))
    expected = ids(run(local)["guided"])

    release, work = threading.Event(), getattr(*stuck_in)
    monkeypatch.setattr(*stuck_in, lambda *args, **options: release.wait(60) and work(*args, **options))
    for id in ("guided", "aborted"):
        submit(local, id, **guide("[a-f]{12}"))
    submit(local, "other", max_tokens=30, ignore_eos=True)
    updates = run(local, until="other")
    assert {id: len(own) for id, own in updates.items()} == {"other": 30}
    local.engine.remove("aborted")
    release.set()
    assert {id: ids(own) for id, own in run(local).items()} == {"guided": expected}
    assert local.engine.load().cache_usage == 0


def test_a_guided_answer_goes_on_after_a_restart(llama):
    local, fields = LocalEngine(llama.folder), guide("[a-f]{9}-[0-9]{9}") | {"temperature": 1.0}
    submit(local, "first", **fields)
    whole = ids(run(local)["first"])
    submit(local, "again", whole[:7], probation=4, **fields)
    submit(local, "other", max_tokens=9)
    assert ids(run(local)["again"]) == whole[7:]


@pytest.mark.parametrize("method", ["read", "match"])
def test_an_exception_in_a_grammar_fails_only_its_request(llama, monkeypatch, method):
    monkeypatch.setattr(Grammar, method, lambda *_, **__: 1 / 0)
    failed, other = LocalEngine(llama.folder).generate(tiny.prompts(3, 4), [guide("a+"), {}], max_tokens=5)
    assert ("ZeroDivisionError" in failed.error, other.error, len(other.token_ids)) == (True, "", 5)


@pytest.mark.parametrize(("rules", "error"), [(7000, ""), (9000, "brackets and escapes, and may have 200000")])
def test_the_deepest_grammar_that_is_allowed_fits_the_stack(llama, rules, error):
    lines = [f"r{number}: {'(' * 25}r{number + 1}{')' * 25}" for number in range(rules)]
    grammar = "\n".join(["start: r0", *lines, f'r{rules}: "x"'])
    local = LocalEngine(llama.folder)
    local.engine.submit(Submit("deep", Request([5], SamplingParams(max_tokens=2), [], grammar=grammar)))
    [update] = run(local)["deep"]
    assert error in update.error and update.finish_reason == ("" if error else "eos_token")


def test_consuming_a_token_lets_other_threads_run():
    """With this interval, another thread runs only if llguidance lets go of the interpreter's lock."""
    import llguidance

    matcher = new_matcher(llguidance.LLTokenizer("byte"), 'start: s\ns: s s | "a"')
    assert consume(matcher, b"a")
    start, ran = threading.Event(), []
    other = threading.Thread(target=lambda: start.wait() and ran.append(True))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        start.set()
        assert consume(matcher, b"a" * 150) and ran
    finally:
        sys.setswitchinterval(interval)
    assert not consume(matcher, b"b")


class Clocks:
    """Stands in for the time module, so that a job's cost and the time that passes are exact."""

    def __init__(self):
        self.now = 0.0
        self._local = threading.local()

    def monotonic(self):
        return self.now

    def thread_time(self):
        return getattr(self._local, "spent", 0.0)

    def spend(self, seconds):
        self._local.spent = self.thread_time() + seconds


def jobs_in_a_minute(monkeypatch, costs, others=(), shares_cores=True):
    """How many jobs of these costs each request gets done, in steps of 0.1 s."""
    clocks = Clocks()
    monkeypatch.setattr(grammar_workers, "time", clocks)
    workers, counts, ready = GrammarWorkers(50_000, shares_cores), dict.fromkeys(costs, 0), list(costs)
    for _ in range(600):
        for id in ready:
            workers.advance(id, lambda id=id: clocks.spend(costs[id]), patience=60)
            counts[id] += 1
        workers.wait()
        clocks.now += 0.1
        ready = [id for id, _ in workers.finished([*costs, *others])]
    return counts


def test_costly_grammars_share_8_percent_of_the_time_and_a_cheap_one_never_waits(monkeypatch):
    costs = {"cheap": 0.001, "a": 0.05, "b": 0.05, "c": 0.4}
    counts = jobs_in_a_minute(monkeypatch, costs, others=["plain"])
    assert counts["cheap"] == 600
    spent = [counts[id] * costs[id] for id in "abc"]
    assert 0.08 * 60 < sum(spent) < 0.1 * 60 and min(spent) > 1


def test_nothing_is_rationed_if_nobody_would_gain(monkeypatch):
    assert jobs_in_a_minute(monkeypatch, {"a": 0.015, "b": 0.019}) == {"a": 600, "b": 600}
    assert jobs_in_a_minute(monkeypatch, {"a": 0.019}, others=["plain"], shares_cores=False) == {"a": 600}


def test_the_samples_of_one_slow_grammar_leave_threads_for_another():
    workers, may_end = GrammarWorkers(100, shares_cores=False), threading.Event()
    try:
        for sample in range(16):
            workers.compile(f"slow {sample}", may_end.wait, grammar="slow")
        workers.compile("small", lambda: None, grammar="small")
        assert wait_for(lambda: workers.finished([]), 30) == [("small", None)]
    finally:
        may_end.set()

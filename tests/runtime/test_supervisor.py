"""The supervisor's decisions, over stand-ins for processes that would take seconds to start."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.server import wait_for
from trireme.config.errors import EngineError, RequestError
from trireme.config.options import ModelOptions
from trireme.config.request import Limits, Request, SamplingParams
from trireme.engine.messages import Load, Update
from trireme.runtime import supervisor
from trireme.runtime.messages import Failed, StageAdapters, Step, SwitchAdapters, Verdict
from trireme.text.answer import Token

POISON = [13]


@pytest.fixture
def processes(monkeypatch):
    class Processes:
        """A step serves the oldest request, and a poisoned one kills it."""

        limits = Limits(99, 100, 50)
        answers = True  # A change of adapters.

        def __init__(self, setup, restart_with=None):
            self.failure, self.queue = None, []
            self.adapters, self.staged, self.verdicts = restart_with or [], None, []

        def send(self, message):
            if isinstance(message, StageAdapters):
                self.staged = message.adapters
            elif isinstance(message, SwitchAdapters):
                self.adapters = self.staged
            else:
                return self.queue.append((message, len(message.generated)))
            self.verdicts += [Verdict()] * self.answers

        send_to_all = send

        def verdict(self):
            return self.verdicts.pop() if self.verdicts else None

        def steps(self, timeout, also=()):
            if not self.queue:
                return []
            (message, count), rest = self.queue[0], self.queue[1:]
            if message.request.prompt == POISON:
                self.failure = Failed("It died.")
                return [Step([], Load(), message.id if message.probation else "")]
            last = count + 1 == message.request.params.max_tokens
            self.queue = rest if last else [(message, count + 1), *rest]
            return [Step([Update(message.id, Token(1), "length" * last)], Load())]

        def close(self):
            pass

    monkeypatch.setattr(supervisor, "EngineProcesses", Processes)
    return Processes


@pytest.fixture
def engine(processes):
    return supervisor.Supervisor(
        SimpleNamespace(options=ModelOptions(allow_adapter_updates=True), adapter_fingerprints={})
    )


def run(engine, prompts, polls=1000):
    for id, prompt in prompts.items():
        engine.submit(id, engine.admit(Request(prompt, SamplingParams(), [])))
    return [update for _ in range(polls) for update in engine.poll()]


def test_many_copies_of_a_killing_request_do_not_end_a_server_that_works(engine):
    assert len(run(engine, {"first": [1]})) == 99
    updates = run(engine, dict.fromkeys("abcdefgh", POISON))
    assert [update.id for update in updates if "keeps killing" in update.error] == list("abcdefgh")
    assert len(run(engine, {"last": [1]})) == 99


def test_an_engine_that_never_gave_a_token_is_given_up(engine):
    with pytest.raises(EngineError, match="died 10 times"):
        run(engine, dict.fromkeys("abcdefgh", POISON))


def test_with_less_memory_an_answer_ends_where_the_room_does(engine, processes):
    assert len(run(engine, {"fits": [1] * 10, "past": [1] * 60}, polls=5)) == 5
    processes.limits = replace(processes.limits, max_input_tokens=49, max_total_tokens=50)
    engine._processes.failure = Failed("Memory ran out.")
    refused, *updates = run(engine, {})
    assert (refused.id, "only 50 tokens" in refused.error) == ("past", True)
    assert (len(updates), updates[-1].finish_reason) == (35, "length")


def test_a_restart_that_never_ends_counts_as_failed(engine, processes, monkeypatch):
    processes.limits, engine._processes.failure = None, Failed("It died.")
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=iter(range(0, 10**6, 100)).__next__))
    with pytest.raises(EngineError, match=r"failed to restart 3 times\. The shards did not load again within 300 s"):
        run(engine, {})


@pytest.fixture
def adapter(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    save_file({"lora": np.zeros(1)}, tmp_path / "adapter_model.safetensors")
    return str(tmp_path)


def poll_until(engine, condition):
    wait_for(lambda: (engine.poll(), condition())[1], seconds=20)


def held(engine):
    return [(adapter.id, adapter.slot) for adapter in engine._processes.adapters]


def test_a_load_is_resolved_by_the_polling_thread_once_the_limits_have_it(engine, adapter):
    seen = []
    loading = engine.load_adapter("a", adapter)
    loading.add_done_callback(lambda _: seen.append((threading.current_thread(), engine.limits.adapters)))
    assert "still being loaded" in str(engine.unload_adapter("a").exception(0))
    poll_until(engine, loading.done)
    assert seen == [(threading.current_thread(), ("a",))]


def test_an_unloaded_adapter_is_held_until_its_requests_end_and_then_its_slot_is_reused(engine, adapter):
    poll_until(engine, engine.load_adapter("a", adapter).done)
    request = engine.admit(Request([1], SamplingParams(adapter_id="a"), []))
    engine.submit("running", request)
    assert engine.unload_adapter("a").result(0) is None
    with pytest.raises(RequestError, match="has been unloaded"):
        engine.submit("late", request)
    poll_until(engine, engine.load_adapter("a", adapter).done)
    engine._processes.failure = Failed("It died.")
    run(engine, {}, polls=3)
    assert (engine.restarts, held(engine)) == (1, [("a,1", 1), ("a,2", 2)])
    assert run(engine, {})[-1].finish_reason == "length"
    poll_until(engine, engine.load_adapter("b", adapter).done)
    assert held(engine) == [("a,2", 2), ("b,3", 1)]


@pytest.mark.parametrize("end", ["close", "give up", "hang"])
def test_a_load_that_the_ranks_never_answer_is_resolved_in_the_end(engine, processes, adapter, end):
    processes.answers = False
    loading = engine.load_adapter("a", adapter)
    poll_until(engine, lambda: engine._processes.staged)
    if end == "close":
        engine.close()
    elif end == "give up":
        engine._processes.failure = Failed("Its files changed.", final=True)
        with pytest.raises(EngineError, match="cannot be restarted"):
            engine.poll()
    else:
        while not loading.done():
            poll_until(engine, lambda: engine._processes.staged)
            engine._adapters._change.began -= 1000
            engine.poll()
    assert isinstance(loading.exception(0), EngineError) and engine.limits.adapters == ()
    if end != "hang":
        assert isinstance(engine.load_adapter("b", adapter).exception(0), EngineError)

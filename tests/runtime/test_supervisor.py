"""The supervisor's decisions, over stand-ins for processes that would take seconds to start."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from trireme.config.errors import EngineError
from trireme.config.options import ModelOptions
from trireme.config.request import Limits, Request, SamplingParams
from trireme.engine.messages import Load, Update
from trireme.runtime import supervisor
from trireme.runtime.messages import Failed, Step
from trireme.text.answer import Token

POISON = [13]


@pytest.fixture
def processes(monkeypatch):
    class Processes:
        """A step serves the oldest request, and a poisoned one kills it."""

        limits = Limits(99, 100, 50)

        def __init__(self, setup, restart_with=None):
            self.failure, self.queue = None, []

        def send(self, message):
            self.queue.append((message, len(message.generated)))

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
    return supervisor.Supervisor(SimpleNamespace(options=ModelOptions(), adapter_fingerprints={}))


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

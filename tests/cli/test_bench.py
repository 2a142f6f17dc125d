"""The parts of `trireme bench` that need no server."""

import itertools

import pytest

from trireme.cli.bench import run
from trireme.cli.bench.workloads import WORKLOADS, Timing, those_that_fit
from trireme.config.errors import EngineError
from trireme.config.request import Limits

IDS = list(range(100))


class Scripted:
    """A target that fails on its request number `fails_at`."""

    def __init__(self, name, fails_at=None, processes=()):
        self.name, self.fails_at, self.processes = name, fails_at, list(processes)
        self.calls = 0

    def run(self, prompts, new_tokens, clients):
        self.calls += 1
        if self.calls == self.fails_at:
            raise EngineError("It has gone.")
        return [Timing(0.1, 0.2, new_tokens) for _ in prompts]


@pytest.mark.parametrize(
    ("longest_prompt", "total", "fits"), [(7000, 7128, True), (7000, 7127, False), (6999, 8192, False)]
)
def test_a_workload_that_the_context_cannot_hold_is_skipped(caplog, longest_prompt, total, fits):
    chosen = those_that_fit(list(WORKLOADS.values()), Limits(longest_prompt, total, vocab_size=100))
    assert [workload.name for workload in chosen] == ["W1", "W2", "W3", "W4", "W5"][: 4 + fits]
    told = "Skipping W5: it needs a prompt of 7000 tokens and 7128 in all, "
    told += f"and the limits are {longest_prompt} and {total}."
    assert (told in caplog.text) == (not fits)


@pytest.mark.parametrize("fails_at", [1, 3])
def test_a_failed_target_ends_the_run_or_is_left_out(caplog, fails_at):
    with pytest.raises(EngineError):
        run.measure(WORKLOADS["W1"], [Scripted("broken", fails_at)], IDS, repeats=3)
    broken, sound = Scripted("broken", fails_at), Scripted("sound")
    figures = run.measure(WORKLOADS["W1"], [broken, sound], IDS, repeats=3, keep_going=True)
    assert [row.target for row in figures] == ["sound"]
    assert (broken.calls, sound.calls) == (fails_at, 4)
    assert "broken is left out of W1: It has gone." in caplog.text


def test_a_server_that_spins_between_runs_is_named(caplog, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(run, "cpu_seconds", lambda processes: next(clock) if processes else 0)
    monkeypatch.setattr(run, "resident_bytes", lambda processes: 0)
    monkeypatch.setattr(run, "_IDLE_CHECKS", 2)
    run.measure(WORKLOADS["W3"], [Scripted("quiet")], IDS, repeats=1)
    assert "Busy" not in caplog.text
    run.measure(WORKLOADS["W3"], [Scripted("quiet"), Scripted("spinning", processes=[1])], IDS, repeats=1)
    assert "Busy between runs, which slows the others: spinning." in caplog.text

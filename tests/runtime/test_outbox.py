from queue import SimpleQueue

from trireme.engine.messages import Load, Update
from trireme.runtime import outbox
from trireme.text.answer import Token


def test_tokens_wait_for_company_but_not_first_or_last_ones_nor_for_ever(monkeypatch):
    now, sent = [100.0], SimpleQueue()
    monkeypatch.setattr(outbox, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    box = outbox.Outbox(lambda step: sent.put([(update.id, update.token.id) for update in step.updates]))

    def step(seconds, *updates):
        now[0] += seconds
        box.put(list(updates), Load())
        return [sent.get() for _ in range(sent.qsize())]

    assert step(1, Update("a", Token(0))) == [[("a", 0)]], "after a slow step"
    assert step(0.02, Update("a", Token(1)), Update("b", Token(0), queue_seconds=0)) == [[("b", 0)]]
    assert step(0.02, Update("a", Token(2)), Update("b", Token(1), "length")) == [[("b", 1)]]
    assert step(0.02, Update("a", Token(3))) == [[("a", 1), ("a", 2), ("a", 3)]]
    assert step(0.001, Update("a", Token(4))) == []
    now[0] += 0.05  # The next step stalls.
    assert sent.get(timeout=60) == [("a", 4)]

"""`llm`'s dispatcher on real links. The test plays Triton and the detokenizer's instances, so it can stall them."""

import select
import sys
from contextlib import closing
from importlib import import_module
from unittest.mock import MagicMock

import pytest

from trireme.backend.link import connect, listener_of
from trireme.backend.wire import Ack, Cancel, Pull, Tokenized
from trireme.config.request import Request, SamplingParams
from trireme.text.answer import Token

STREAMED = Tokenized(Request([5], SamplingParams(stream=True), []))


@pytest.fixture
def clock():
    """It stands still, so no heartbeat falls due until a test moves it."""
    return MagicMock(**{"monotonic.return_value": 0.0})


@pytest.fixture
def dispatcher(monkeypatch, clock):
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", MagicMock())  # It exists only inside Triton.
    module = import_module("trireme.backend.relay.dispatcher")
    monkeypatch.setattr(module, "time", clock)
    with closing(module.Dispatcher()) as dispatcher:
        yield dispatcher


def settle(dispatcher):
    """Lets it handle all that was sent to it. Returns the cancelled ids."""
    cancelled = []
    while select.select([dispatcher], [], [], 0)[0]:
        cancelled += dispatcher.poll()
    dispatcher.flush()
    return cancelled


def received(link):
    """Each response's tokens, if a message has come."""
    if not select.select([link], [], [], 0)[0]:
        return None
    return [[token.id for token in progress.tokens] for progress in link.receive_progress()]


def generate(dispatcher, delivery, *ids):
    for id in ids:
        progress = dispatcher.next_progress(delivery)
        progress.tokens.append(Token(id))
        progress.queue_seconds = 0.0 if id == 0 else None
        settle(dispatcher)
    return progress


def test_tokens_share_a_response_while_their_instance_is_busy(dispatcher):
    stalled, other = (dispatcher.open(MagicMock(), STREAMED) for _ in range(2))
    busy, idle = (connect(listener_of(stalled.id)) for _ in range(2))
    generate(dispatcher, stalled, 0, 1, 2)
    busy.send(Ack(stalled.id))
    idle.send(Ack(other.id))
    settle(dispatcher)
    assert received(busy) == [[0], [1, 2]], "the first token shares none"

    generate(dispatcher, stalled, 3, 4, 5).finish_reason = "length"
    dispatcher.end(stalled)
    generate(dispatcher, other, 0)
    assert (received(busy), received(idle)) == (None, [[0]])
    busy.send(Pull())
    settle(dispatcher)
    assert received(busy) == [[3, 4, 5]]


def test_an_ending_outlasts_a_heartbeat_that_is_answered_too_late(dispatcher, clock):
    delivery = dispatcher.open(MagicMock(), STREAMED)
    link = connect(listener_of(delivery.id))
    link.send(Ack(delivery.id))
    generate(dispatcher, delivery, 0)
    assert received(link) == [[0]]
    clock.monotonic.return_value = 1.0
    generate(dispatcher, delivery, 1).finish_reason = "length"
    assert delivery.awaits_ack
    dispatcher.end(delivery)
    clock.monotonic.return_value = dispatcher.next_timer()
    settle(dispatcher)
    link.send(Ack(delivery.id))
    link.send(Pull())
    settle(dispatcher)
    assert received(link) == [[1]]


def test_any_instance_may_cancel_and_a_dead_one_s_requests_are_cancelled(dispatcher):
    first, second = (dispatcher.open(MagicMock(), STREAMED) for _ in range(2))
    one, another = (connect(listener_of(first.id)) for _ in range(2))
    one.send(Ack(first.id))
    another.send(Ack(second.id))
    another.send(Cancel(first.id))
    assert settle(dispatcher) == [first.id]
    another.close()
    assert settle(dispatcher) == [second.id]

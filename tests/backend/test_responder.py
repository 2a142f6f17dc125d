"""The detokenizer's loop on a real link. The test plays `llm` and Triton."""

import socket
import sys
from importlib import import_module
from unittest.mock import MagicMock

import msgspec
import pytest

from trireme.backend.gateway_wire import PackedResponse
from trireme.backend.link import Link
from trireme.backend.wire import Cancel, Open, Progress, Pull, Tokenized
from trireme.config.request import Request, SamplingParams
from trireme.text.answer import AnswerDelta, Token


class Panic(BaseException):
    pass


def panic():
    raise Panic("It broke.")


@pytest.mark.parametrize("spoiled", [panic, lambda: AnswerDelta("\ud83d", token_ids=[1])])
def test_a_response_that_cannot_be_made_fails_only_its_own_stream(monkeypatch, spoiled):
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", MagicMock())  # It exists only inside Triton.
    module = import_module("trireme.backend.responder")
    deltas = iter([spoiled, lambda: AnswerDelta("fine", token_ids=[1])])
    monkeypatch.setattr(module, "Answer", lambda *_: MagicMock(extend=lambda *_: next(deltas)()))
    monkeypatch.setattr(module, "bundle_response", msgspec.msgpack.encode)
    sent = []
    monkeypatch.setattr(module, "send", lambda sender, response, *_, **__: sent.append((sender, response)) or True)
    llm, own = map(Link, socket.socketpair())
    responder = module.Responder(own, None, None)
    request = Request([5], SamplingParams(stream=True), [])
    for number, id in enumerate(("spoiled", "other"), 1):
        responder.open(id, Open(id, Tokenized(request, "gateway", bundle_key="key", number=number)), False)

    llm.send([Progress("spoiled", tokens=[Token(1)]), Progress("other", tokens=[Token(1)], finish_reason="length")])
    assert Cancel("spoiled") in list(iter(llm.receive_feedback, Pull()))
    responder.close()
    llm.close()
    (_, bundle), *closings = sent[2:]
    failure, answer = msgspec.msgpack.decode(bundle, type=list[PackedResponse])
    assert (failure.request, "The detokenizer failed" in failure.error) == (1, True)
    assert (answer.request, answer.text, answer.error) == (2, "fine", "")
    assert closings == [("spoiled", None), ("other", None)]

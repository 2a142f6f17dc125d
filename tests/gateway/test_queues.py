"""How the gateway orders the responses in bundles, and joins those that wait for a client."""

import asyncio

import pytest

from trireme.backend.gateway_wire import Extras, PackedPart, PackedResponse
from trireme.gateway import bundles
from trireme.gateway.arrivals import Arrivals
from trireme.gateway.errors import GatewayError
from trireme.text.parsers.parts import Content, Thought


def token(text, **fields):
    return PackedResponse(text=text, new_tokens=1, **fields)


def test_a_stalled_client_gets_each_choice_s_tokens_together_and_then_the_error():
    async def main():
        arrivals = Arrivals()
        for _ in range(70):
            arrivals.put(0, token("a"))
            arrivals.put(1, token("b", extras=Extras(token_ids=[7])))
        taken = [await arrivals.get() for _ in range(4)]
        assert [(choice, each.text) for choice, each in taken] == [
            (0, "a" * 64),
            (1, "b" * 64),
            (0, "a" * 6),
            (1, "b" * 6),
        ]
        assert (taken[3][1].new_tokens, taken[3][1].extras.token_ids) == (6, [7] * 6)
        arrivals.put(0, token("c"))
        arrivals.fail(GatewayError("generation", "It broke."))
        assert await arrivals.get() == (0, token("c")), "it was added to one that had been sent"
        with pytest.raises(GatewayError):
            await arrivals.get()

    asyncio.run(main())


def test_joined_responses_keep_their_parts_in_order():
    thought = PackedPart(thought=Thought("hm"))
    arrivals = Arrivals()
    arrivals.put(0, token("a"))
    arrivals.put(0, token("", extras=Extras(parts=[thought], reasoning_tokens=1)))
    arrivals.put(0, token("b", finish_reason="stop_sequence", extras=Extras(stop_string="!")))
    parts = [PackedPart(content=Content("a")), thought, PackedPart(content=Content("b"))]
    extras = Extras(parts=parts, reasoning_tokens=1, stop_string="!")
    joined = PackedResponse(text="ab", new_tokens=3, finish_reason="stop_sequence", extras=extras)
    assert asyncio.run(arrivals.get()) == (0, joined)


def test_responses_are_put_in_order_and_a_lost_one_fails_only_its_request(monkeypatch):
    monkeypatch.setattr(bundles, "_MISSING_SECONDS", 0)

    async def main():
        group, whole, broken = bundles.Bundles(), Arrivals(), Arrivals()
        first, second = (group.add(lambda each, to=to: to.put(0, each), to.fail) for to in (whole, broken))
        group.receive([token("b", request=first, index=1), token("y", request=second, index=1)])
        group.receive([token("a", request=first, index=0), token("gone", request=second + 1)])
        with pytest.raises(GatewayError, match="was lost"):
            await broken.get()
        assert (await whole.get())[1].text == "ab"
        group.receive([token("c", request=first, index=2)])
        assert (await whole.get())[1].text == "c"

    asyncio.run(main())


def test_a_broken_call_fails_those_that_shared_its_bundles_and_no_later_request():
    group, failed = bundles.Bundles(), []
    old_key = group.key
    group.add(None, lambda _: failed.append("sharing"), old_key)
    group.add(None, lambda _: failed.append("unstreamed"))
    group.retire(old_key)
    group.add(None, lambda _: failed.append("later"), group.key)
    group.fail_all(old_key, GatewayError("unavailable", "It broke."))
    assert failed == ["sharing"]


def test_a_large_bundle_waits_for_those_queued_behind_it():
    async def main():
        group, got = bundles.Bundles(), []
        numbers = [group.add(got.append, got.append) for _ in range(100)]
        for index in range(3):
            group.receive([token("a", request=number, index=index) for number in numbers])
        assert got == []
        while not got:
            await asyncio.sleep(0)
        assert [each.index for each in got] == [0] * 100 + [1] * 100 + [2] * 100

    asyncio.run(main())

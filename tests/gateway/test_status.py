"""What the gateway makes of status queries that are slow, as they are under a flood."""

import asyncio

import pytest

from trireme.gateway import status
from trireme.gateway.errors import GatewayError


class Ensemble:
    """Answers the nth query with n, when it is told to."""

    def __init__(self):
        self.asked = 0
        self.may_answer = asyncio.Event()

    async def query(self):
        self.asked += 1
        number = self.asked
        await self.may_answer.wait()
        return number


def test_many_callers_share_a_query_but_not_one_that_began_before_they_asked():
    async def run():
        ensemble = Ensemble()
        watch = status.StatusWatch(ensemble.query)
        early = watch.fresh()
        await asyncio.sleep(0)
        late = [watch.fresh() for _ in range(100)]
        late.pop().cancel()
        ensemble.may_answer.set()
        return await early, set(await asyncio.gather(*late))

    assert asyncio.run(run()) == (1, {2})


def test_an_earlier_answer_stands_in_only_while_the_ensemble_answers_others(monkeypatch):
    async def run():
        ensemble = Ensemble()
        watch = status.StatusWatch(ensemble.query)
        ensemble.may_answer.set()
        assert await watch.fresh() == 1
        ensemble.may_answer.clear()
        await asyncio.sleep(0.5)
        watch.note_alive()
        monkeypatch.setattr(status, "_PATIENCE_SECONDS", 0)
        assert await watch.soon() == 1
        watch.doubt()
        with pytest.raises(GatewayError, match="did not answer"):
            await watch.soon()

    monkeypatch.setattr(status, "_QUERY_SECONDS", 0.4)
    asyncio.run(run())

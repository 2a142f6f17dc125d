"""The models that the gateway serves, and the meaning of a request's `model`."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath

from tritonclient.utils import InferenceServerException

from trireme.config.callers import Status
from trireme.config.errors import LoadError
from trireme.config.options import DEFAULT_NAME, model_name
from trireme.gateway.errors import GatewayError
from trireme.gateway.status import SharedQuery
from trireme.gateway.triton import EnsembleClient, connect

# These mean the default model. huggingface_hub sends "dummy" when it is given only an address.
_NO_NAMES = ("", "tgi", "dummy")
_LONGEST_PATH = 4096
_LISTING_SECONDS = 10
_RELIST_SECONDS = 2  # For health checks and metrics, which a router may ask for many times a second.


@dataclass(frozen=True)
class Served:
    """An ensemble's base model, or one of its adapters."""

    ensemble: str
    adapter: str = ""

    @property
    def full_name(self) -> str:
        """The name that no other has."""
        return f"{self.ensemble}:{self.adapter}" if self.adapter else self.ensemble


class Names:
    """What each model is called, given each ensemble's Status."""

    def __init__(self, statuses: Mapping[str, Status]) -> None:
        self._ids: dict[Served, str] = {}
        for name, status in statuses.items():
            self._ids[Served(name)] = status.model_id
            self._ids |= {Served(name, adapter): adapter for adapter in status.limits.adapters}

    def exact(self, model: str) -> list[Served]:
        by_full_name = [served for served in self._ids if served.full_name == model]
        by_id = [served for served, id in self._ids.items() if id == model]
        if len({served.ensemble for served in by_id + by_full_name}) == 1:
            return by_id[-1:] or by_full_name  # An adapter may have the name of its own base model.
        return by_full_name or by_id

    def shortened(self, model: str) -> list[Served]:
        """Those whose id ends with these parts. So an organisation may be left out, but not exchanged."""
        if len(model) > _LONGEST_PATH:  # Splitting megabytes would stall all other requests.
            return []
        parts = PurePath(model).parts
        bases = {served: PurePath(id).parts for served, id in self._ids.items() if not served.adapter}
        return [served for served, id in bases.items() if id[-len(parts) :] == parts]

    def listed(self, served: Served) -> str:
        """Its id, unless that would choose another too."""
        id = self._ids[served]
        return id if self.exact(id) == [served] else served.full_name

    def all(self) -> list[str]:
        return list(map(self.listed, self._ids))


class Catalog:
    def __init__(self, address: str, names: Sequence[str]) -> None:
        """The first of `names` is the default. With none, it serves each of Trireme's ensembles that Triton loads."""
        self._address = address
        self._names = names
        self._triton = connect(address)
        # One that is unloaded stays here, so that its requests fail instead of going to another.
        self._ensembles = {name: EnsembleClient(address, name) for name in names or [DEFAULT_NAME]}
        self._found = set(names)
        self._discover = SharedQuery(self._find_ensembles)
        self._listed_at = -math.inf

    async def close(self) -> None:
        await asyncio.gather(self._triton.close(), *(ensemble.close() for ensemble in self._ensembles.values()))

    def ensemble(self, served: Served) -> EnsembleClient:
        return self._ensembles[served.ensemble]

    async def find(self, model: str) -> Served:
        if model in _NO_NAMES:
            return await self._default(model)
        known = self._last_names()
        if len(matches := known.exact(model) or known.shortened(model)) == 1:
            ensemble = self.ensemble(matches[0])
            before = ensemble.watch.last
            status = await ensemble.cached_status()
            if before and (status.model_id, status.limits) == (before.model_id, before.limits):
                return matches[0]
        return await self._find_afresh(model)

    async def find_tokenizer(self, model: str) -> Served:
        """The routes that only tokenize take any name, as long as there is but one model."""
        try:
            return await self.find(model)
        except GatewayError as error:
            if error.kind != "not_found" or len(self._found) > 1:
                raise
        return await self._default("")

    async def is_taken(self, name: str) -> bool:
        names = await self.names()
        return name in _NO_NAMES or bool(names.exact(name) or names.shortened(name))

    async def names(self) -> Names:
        """Of the models that answer now. Raises if none does."""
        await self._discover()
        statuses, failures = await self._ask_all(EnsembleClient.status)
        if not statuses:
            raise failures[0]
        return Names(statuses)

    async def statuses(self) -> dict[str, Status]:
        """Of the ensembles that answer, by name. It is quick even under overload."""
        await self._discover_if_due()
        statuses, _ = await self._ask_all(lambda ensemble: ensemble.watch.soon())
        return statuses

    async def takes_images(self) -> bool:
        """Whether any model does. One that is down counts as it last was, so that its requests learn the real cause."""
        await self.statuses()
        return any(each.watch.last and not each.watch.last.limits.image_refusal for each in self._ensembles.values())

    async def is_healthy(self, model: str) -> bool:
        """Whether that model can serve, or without a name whether any can. It does not wait for one that hangs."""
        await self._discover_if_due()
        names = [(await self.find(model)).ensemble] if model else self._to_ask()
        checks = [asyncio.create_task(_can_serve(self._ensembles[name])) for name in names]
        try:
            for check in asyncio.as_completed(checks):
                if await check:
                    return True
            return False
        finally:
            for task in checks:
                task.cancel()

    def _last_names(self) -> Names:
        return Names({name: each.watch.last for name, each in self._ensembles.items() if each.watch.last})

    async def _default(self, model: str) -> Served:
        if not self._found:
            await self._discover()
        if self._names:
            name = self._names[0]
        elif DEFAULT_NAME in self._found or not self._found:
            name = DEFAULT_NAME
        elif len(self._found) == 1:
            [name] = self._found
        else:
            fix = f"Set `model`, or add ?model= to the path, with one of: {', '.join((await self.names()).all())}."
            raise GatewayError("validation", f"This server has several models, and no default. {fix}")
        is_adapter = model and model in (await self._ensembles[name].cached_status()).limits.adapters
        return Served(name, model if is_adapter else "")

    async def _find_afresh(self, model: str) -> Served:
        await self._discover()
        statuses, failures = await self._ask_all(EnsembleClient.status)
        names = Names(statuses)
        matches = names.exact(model)
        if not matches and model in self._found:  # It is down, and the request will say so.
            return Served(model)
        if len(matches := matches or names.shortened(model)) == 1:
            return matches[0]
        if matches:
            choices = ", ".join(map(names.listed, matches))
            raise GatewayError("validation", f"Several models are called {model[:100]!r}. Use one of: {choices}.")
        known = self._last_names()
        if failures and (not statuses or known.exact(model) or known.shortened(model)):
            raise failures[0]
        raise GatewayError("not_found", f"There is no model {model[:100]!r}. Use one of: {', '.join(names.all())}.")

    async def _ask_all(
        self, ask: Callable[[EnsembleClient], Awaitable[Status]]
    ) -> tuple[dict[str, Status], list[GatewayError]]:
        statuses: dict[str, Status] = {}
        failures: list[GatewayError] = []

        async def ask_one(name: str) -> None:
            try:
                statuses[name] = await ask(self._ensembles[name])
            except GatewayError as error:
                failures.append(error)

        names = self._to_ask()
        await asyncio.gather(*map(ask_one, names))
        return {name: statuses[name] for name in names if name in statuses}, failures

    def _to_ask(self) -> list[str]:
        return [name for name in self._ensembles if name in self._found] or [DEFAULT_NAME]

    async def _discover_if_due(self) -> None:
        if not self._found or time.monotonic() - self._listed_at > _RELIST_SECONDS:
            await self._discover()

    async def _find_ensembles(self) -> None:
        """Adds those that Triton has loaded since. If it will not list its models, only the default is seen."""
        if self._names:
            return
        with suppress(InferenceServerException):
            # The repository's index would list them too, but Triton reads its storage for that.
            statistics = await self._triton.get_inference_statistics(client_timeout=_LISTING_SECONDS)
            ready = {model.name for model in statistics.model_stats}
            for name in sorted(ready - self._found):
                if await self._is_ours(name, ready):
                    self._found.add(name)
                    if name not in self._ensembles:
                        self._ensembles[name] = EnsembleClient(self._address, name)
            self._listed_at = time.monotonic()

    async def _is_ours(self, name: str, ready: set[str]) -> bool:
        with suppress(LoadError):  # No ensemble of ours can have that name.
            if (llm := model_name(name, "llm")) in ready:
                config = (await self._triton.get_model_config(llm, client_timeout=_LISTING_SECONDS)).config
                return {"format_version", "model_id"} <= set(config.parameters)
        return False


async def _can_serve(ensemble: EnsembleClient) -> bool:
    with suppress(GatewayError):
        return not (await ensemble.watch.soon()).trouble
    return False

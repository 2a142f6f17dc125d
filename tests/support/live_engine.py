"""A LocalEngine whose adapters change."""

from dataclasses import replace
from itertools import count

from tests.support.engine import LocalEngine
from trireme.checkpoint.fingerprint import Fingerprint
from trireme.checkpoint.source import Source
from trireme.runtime.messages import ServedAdapter


class LiveEngine(LocalEngine):
    """Its adapters can be changed between two calls of `generate`."""

    def __init__(self, folder, **flags):
        super().__init__(folder, allow_adapter_updates=True, **flags)

    def serve(self, **folders):
        """Serves just these. One that it already has keeps its slot."""
        slots = {name: slot for name, slot in self.engine.adapter_slots.items() if name in folders}
        free = (slot for slot in count(1) if slot not in slots.values())
        adapters = [
            ServedAdapter(name, name, slots.get(name) or next(free), Fingerprint.of(Source(folder).as_adapter()))
            for name, folder in folders.items()
        ]
        for rank in self._ranks:
            rank.adapters.stage(adapters)
        for rank in self._ranks:
            rank.switch_adapters()
            rank.tell_of_adapters(self.engine)
        self.rank = self._ranks[0] = replace(self.rank, limits=replace(self.rank.limits, adapters=tuple(folders)))

"""Finds the request that killed an engine, if one did.

After a restart, the requests that the dead engine was serving are on probation: each takes its next steps alone.
If one of them was the cause, the engine dies again in that request's own step, and the others are cleared.
"""

from trireme.scheduler.scheduler import Work
from trireme.scheduler.sequence import Sequence


class Probation:
    def __init__(self) -> None:
        # For each suspect, the length of answer at which it is cleared. The one whose turn is next comes first.
        self._until: dict[str, int] = {}
        self._others_turn = False

    def __bool__(self) -> bool:
        return bool(self._until)

    def __contains__(self, id: str) -> bool:
        return id in self._until

    def add(self, sequence: Sequence, tokens: int) -> None:
        if tokens:
            self._until[sequence.id] = sequence.generated + tokens

    def remove(self, id: str) -> None:
        self._until.pop(id, None)

    def narrow(self, work: Work) -> tuple[Work, str]:
        """Cuts a step down to one suspect, and gives its id. Every other step is for all who are not suspects."""
        for sequence, _ in work:
            if sequence.generated >= self._until.get(sequence.id, 0):
                self.remove(sequence.id)
        suspects = {pair[0].id: pair for pair in work if pair[0].id in self._until}
        others = [pair for pair in work if pair[0].id not in suspects]
        self._others_turn = not self._others_turn
        if not suspects or (others and self._others_turn):
            return others, ""
        id = next(id for id in self._until if id in suspects)
        self._until[id] = self._until.pop(id)
        return [suspects[id]], id

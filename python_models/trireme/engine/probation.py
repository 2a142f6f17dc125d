"""After an engine has died, the requests that it was serving take their next steps alone.

If one of them was the cause, the engine dies again in that request's own step, and the others are cleared.
"""

from trireme.scheduler.sequence import Sequence

Work = list[tuple[Sequence, int]]


class Probation:
    def __init__(self) -> None:
        self._until: dict[str, int] = {}  # A count of generated tokens. Whoever has waited longest is first.
        self._others_turn = False

    def __bool__(self) -> bool:
        return bool(self._until)

    def add(self, sequence: Sequence, tokens: int) -> None:
        if tokens:
            self._until[sequence.id] = sequence.generated + tokens

    def remove(self, id: str) -> None:
        self._until.pop(id, None)

    def narrow(self, work: Work) -> tuple[Work, str]:
        """One suspect's work and its id, or on every other turn that of all the rest."""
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

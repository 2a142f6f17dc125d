"""Guesses a sequence's next tokens from what followed the last time that its ending occurred."""

_KEY = 3  # Tokens that must match.


class Lookup:
    def __init__(self) -> None:
        self._follower: dict[tuple[int, ...], int] = {}  # Where the text went on after these tokens.
        self._indexed = _KEY

    def guess(self, tokens: list[int], most: int) -> list[int]:
        """`tokens` may only have grown since the last call. A longer match earns a longer guess, as wrong ones cost."""
        for place in range(self._indexed, len(tokens)):
            self._follower[tuple(tokens[place - _KEY : place])] = place
        self._indexed = max(self._indexed, len(tokens))
        if most < 1 or (start := self._follower.get(tuple(tokens[-_KEY:]))) is None:
            return []
        matched = _KEY
        while matched < min(start, most + _KEY) and tokens[start - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        return tokens[start : start + min(most, matched - _KEY + 1)]

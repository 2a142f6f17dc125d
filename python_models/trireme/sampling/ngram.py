"""Proposes draft tokens for speculative decoding by n-gram look-up, also called prompt look-up."""

_NGRAM = 3  # Tokens that must match.


class NgramProposer:
    """For one sequence. It proposes what followed the last time that the sequence's final n-gram occurred."""

    def __init__(self) -> None:
        self._continuation: dict[tuple[int, ...], int] = {}  # For each n-gram, the position after it.
        self._indexed = _NGRAM

    def propose(self, tokens: list[int], most: int) -> list[int]:
        """`tokens` may only have grown since the last call. A longer match earns more drafts, as wrong ones cost."""
        for position in range(self._indexed, len(tokens)):
            self._continuation[tuple(tokens[position - _NGRAM : position])] = position
        self._indexed = max(self._indexed, len(tokens))
        start = self._continuation.get(tuple(tokens[-_NGRAM:]))
        if start is None or most < 1:
            return []
        matched = _NGRAM
        while matched < min(start, most + _NGRAM) and tokens[start - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        return tokens[start : start + min(most, matched - _NGRAM + 1)]

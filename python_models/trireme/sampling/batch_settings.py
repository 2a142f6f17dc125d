"""The sampling settings of a step's rows, as arrays. Only a row whose sequence has changed is worked out again."""

import hashlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trireme.config.request import Request, SamplingParams
from trireme.kernels.sampling import Setting
from trireme.sampling.context import SamplingContext
from trireme.sampling.penalties import has_penalty

_SMALLEST, _LARGEST = 1e-30, 1e30  # Of a divisor. Between these, it and its inverse are ordinary float32 numbers.
_ROW = np.dtype(
    [
        ("settings", np.float64, len(Setting)),
        ("seed", np.uint64),  # Hashed, so that neighbouring seeds have nothing in common.
        ("penalty", np.bool_),
        ("logprobs", np.bool_),
        ("rules", np.bool_),
        ("drafts", np.bool_),
    ],
    align=True,
)


class BatchSettings:
    def __init__(self) -> None:
        self._contexts: list[SamplingContext] = []
        self._rows: NDArray[Any] = np.empty(0, _ROW)
        self.has_rules = False  # Whether a bias or a ban may apply to some row.
        self.has_drafts = False  # Whether some row follows draft tokens.
        self.is_greedy = True  # Whether all rows are.

    def update(self, contexts: list[SamplingContext]) -> None:
        last = self._contexts
        if contexts == last:
            return
        changed = [row for row, (new, old) in enumerate(zip(contexts, last, strict=False)) if new is not old]
        changed += range(len(last), len(contexts))
        before = self._rows
        self._rows = np.empty(len(contexts), _ROW)
        self._rows[: len(before)] = before[: len(contexts)]
        was_at = {last[row]: row for row in (*changed, *range(len(contexts), len(last))) if row < len(last)}
        for row in changed:
            context = contexts[row]
            if context.drafts:
                self._rows[row] = self._rows[row - 1]
                self._rows["drafts"][row] = True
            else:
                self._rows[row] = before[was_at[context]] if context in was_at else _row_of(context.request)
        self._contexts = contexts.copy()
        self.has_rules = bool(self._rows["rules"].any())
        self.has_drafts = bool(self._rows["drafts"].any())
        self.is_greedy = not self._rows["settings"][:, Setting.INVERSE_TEMPERATURE].any()

    def table(self, generated: NDArray[np.int64]) -> NDArray[np.float64]:
        """The kernels' settings, with the draws for answers of these lengths, and with no row of counts."""
        table: NDArray[np.float64] = self._rows["settings"].copy()
        table[:, Setting.UNIFORM] = _uniforms(self._rows["seed"], generated)
        return table

    def rows_with_penalty(self) -> NDArray[np.intp]:
        return self._rows["penalty"].nonzero()[0]

    def rows_with_drafts(self) -> NDArray[np.intp]:
        return self._rows["drafts"].nonzero()[0]

    def rows_with_logprobs(self) -> list[int]:
        rows: list[int] = self._rows["logprobs"].nonzero()[0].tolist()
        return rows


def settings_of(params: SamplingParams) -> list[float]:
    """A row of the kernels' settings, without the columns that change from step to step."""
    temperature = min(max(params.temperature, _SMALLEST), _LARGEST)
    values = {
        Setting.INVERSE_TEMPERATURE: 1 / temperature if params.temperature else 0,
        Setting.TOP_K: params.top_k,
        Setting.TOP_P: params.top_p,
        Setting.MIN_P_DISTANCE: -math.log(params.min_p) if params.min_p else math.inf,
        Setting.TYPICAL_P: params.typical_p,
        Setting.UNIFORM: 0,
        Setting.REPETITION_PENALTY: max(params.repetition_penalty, _SMALLEST),
        Setting.PRESENCE_PENALTY: params.presence_penalty,
        Setting.FREQUENCY_PENALTY: params.frequency_penalty,
        Setting.COUNTS_ROW: -1,
    }
    return [values[setting] for setting in Setting]


def _row_of(request: Request) -> tuple[list[float], int, bool, bool, bool, bool]:
    params = request.params
    seed = int.from_bytes(hashlib.blake2b(str(params.seed or 0).encode(), digest_size=8).digest())
    has_rules = bool(request.bias or request.banned or params.min_tokens)
    return settings_of(params), seed, has_penalty(params), params.wants_logprobs, has_rules, False


def _uniforms(seeds: NDArray[np.uint64], positions: NDArray[np.int64]) -> NDArray[np.float64]:
    """Numbers between 0 and 1 that depend on nothing else: SplitMix64's output at each position."""
    x = seeds + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    uniforms: NDArray[np.float64] = ((x >> np.uint64(24)) + 0.5) / 2**40
    return uniforms

"""Samples a whole batch on its device. The host waits only once, for everything that the step gave."""

import hashlib
import math
import struct
from collections.abc import Set
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trireme.config.request import Request, SamplingParams
from trireme.kernels.interface import Kernels
from trireme.kernels.sampling import Penalize, Sample, Setting
from trireme.kernels.transfer import download, upload
from trireme.sampling import penalties
from trireme.sampling.context import SamplingContext
from trireme.sampling.sampler import ModelOutput, Sampled, Sampler, read_logprobs
from trireme.sampling.token_counts import TokenCounts
from trireme.text.answer import Token

_TEMPERATURES = (1e-30, 1e30)  # Within these, the inverse is an ordinary float32.


@dataclass(frozen=True, slots=True)
class _Row:
    """What a request's parameters come to. It is worked out once, and not at every step."""

    settings: bytes  # Its row of the kernels' settings.
    seed: int  # Hashed, so that neighbouring seeds have nothing in common.
    has_penalty: bool
    wants_logprobs: bool
    has_rules: bool  # Whether a bias or a ban may apply to it.

    @classmethod
    def of(cls, request: Request) -> "_Row":
        params = request.params
        has_rules = bool(request.bias or request.banned or params.min_tokens)
        digest = hashlib.blake2b(str(params.seed or 0).encode(), digest_size=8).digest()
        settings = struct.pack(f"{len(Setting)}d", *settings_of(params))
        return cls(settings, int.from_bytes(digest), penalties.has_penalty(params), params.wants_logprobs, has_rules)


class DeviceSampler(Sampler):
    def __init__(self, eos_ids: Set[int], undecodable_ids: list[int], kernels: Kernels) -> None:
        super().__init__(eos_ids)
        self._undecodable = upload(undecodable_ids, kernels.device) if undecodable_ids else None
        self._penalize = kernels.prepare(Penalize())
        self._sample = kernels.prepare(Sample())
        self._rows: dict[SamplingContext, _Row] = {}  # Those of the last step.
        self._counts: TokenCounts | None = None

    @torch.inference_mode()
    def sample(self, output: ModelOutput, contexts: list[SamplingContext]) -> Sampled:
        logits = output.logits
        scores = [] if output.prompt_scores is None else [output.prompt_scores]
        if not contexts:
            wait = download(scores[0] if scores else logits.new_empty(0))
            return Sampled(None, lambda: ([], wait()))

        rows = self._rows_of(contexts)
        # For each row that wants log-probabilities, how many alternatives.
        wanted = {
            number: contexts[number].request.params.top_logprobs
            for number, row in enumerate(rows)
            if row.wants_logprobs
        }
        if wanted:
            wanted_rows = upload(list(wanted), logits.device)
            logprobs = logits[wanted_rows].log_softmax(1)  # Before any penalty.
        settings = self._process_logits(logits, contexts, rows)
        ids, highest = self._sample(logits, settings)

        # Everything goes to the host in one copy, which `_read` takes apart.
        parts = [ids, highest]
        top_logprobs = min(max(wanted.values(), default=0), logits.shape[1])
        if wanted:
            top_values, top_ids = logprobs.topk(top_logprobs)
            chosen = logprobs.gather(1, ids[wanted_rows, None])
            parts.append(torch.cat([chosen.double(), top_ids.double(), top_values.double()], 1).flatten())
        wait = download(torch.cat([part.double() for part in parts + scores]))
        return Sampled(ids, lambda: _read(wait(), len(rows), wanted, top_logprobs))

    def _rows_of(self, contexts: list[SamplingContext]) -> list[_Row]:
        known = self._rows
        rows: list[_Row] = []
        for context in contexts:
            rows.append(rows[-1] if context.drafts else known.get(context) or _Row.of(context.request))
        self._rows = dict(zip(contexts, rows, strict=True))
        return rows

    def _process_logits(self, logits: Tensor, contexts: list[SamplingContext], rows: list[_Row]) -> Tensor:
        """Applies biases, penalties and bans. Returns the settings, on the device."""
        table = np.frombuffer(bytearray().join([row.settings for row in rows])).reshape(len(rows), -1)
        table[:, Setting.UNIFORM] = _uniforms([row.seed for row in rows], [context.generated for context in contexts])
        penalized = [number for number, row in enumerate(rows) if row.has_penalty]
        if penalized:
            self._counts = self._counts or TokenCounts(logits.shape[1], logits.device)
            counts_rows, drafts = _count(self._counts, [contexts[number] for number in penalized], contexts)
            table[penalized, Setting.COUNTS_ROW] = counts_rows
        settings = upload(table, logits.device, np.float64)

        has_rules = any(row.has_rules for row in rows)
        if has_rules:
            penalties.add_logit_bias(logits, contexts)
        if penalized and self._counts:
            self._penalize(logits, settings, self._counts.table, drafts)
        # Bans come after the penalties, whose clamping would make -inf finite.
        if self._undecodable is not None:
            logits.index_fill_(1, self._undecodable, -math.inf)
        if has_rules:
            self._ban(logits, contexts)
        penalties.apply_grammars(logits, contexts)
        return settings


def settings_of(params: SamplingParams) -> list[float]:
    """A row of the kernels' settings, without the columns that change from step to step."""
    lowest, highest = _TEMPERATURES
    values = {
        Setting.INVERSE_TEMPERATURE: 1 / min(max(params.temperature, lowest), highest) if params.temperature else 0,
        Setting.TOP_K: params.top_k,
        Setting.TOP_P: params.top_p,
        Setting.MIN_P_DISTANCE: -math.log(params.min_p) if params.min_p else math.inf,
        Setting.TYPICAL_P: params.typical_p,
        Setting.UNIFORM: 0,
        Setting.REPETITION_PENALTY: max(params.repetition_penalty, lowest),
        Setting.PRESENCE_PENALTY: params.presence_penalty,
        Setting.FREQUENCY_PENALTY: params.frequency_penalty,
        Setting.COUNTS_ROW: -1,
    }
    return [values[setting] for setting in Setting]


def _count(
    counts: TokenCounts, penalized: list[SamplingContext], contexts: list[SamplingContext]
) -> tuple[list[int], Tensor | None]:
    """Brings the counts up to date. Returns each penalized context's row in them, and all contexts' draft tokens."""
    sequences = [context for context in penalized if not context.drafts]
    rows = counts.update(sequences)
    if len(sequences) == len(penalized):
        return rows, None
    sequence_numbers = np.cumsum([not context.drafts for context in penalized]) - 1
    most = max(len(context.drafts) for context in contexts)
    drafts = [context.drafts + [-1] * (most - len(context.drafts)) for context in contexts]
    return [rows[number] for number in sequence_numbers], upload(drafts, counts.table.device)


def _uniforms(seeds: list[int], positions: list[int]) -> NDArray[np.float64]:
    """Numbers between 0 and 1 that depend on nothing else: SplitMix64's output at each position."""
    x = np.array(seeds, np.uint64) + np.array(positions, np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    uniforms: NDArray[np.float64] = ((x >> np.uint64(24)) + 0.5) / 2**40
    return uniforms


def _read(
    values: list[float], rows: int, wanted: dict[int, int], top_logprobs: int
) -> tuple[list[Token | None], list[float]]:
    ids, highest, rest = values[:rows], values[rows : 2 * rows], iter(values[2 * rows :])
    tokens = [Token(int(id)) if math.isfinite(logit) else None for id, logit in zip(ids, highest, strict=True)]
    for row, alternatives in wanted.items():
        logprobs = list(islice(rest, 1 + 2 * top_logprobs))
        if tokens[row]:
            tokens[row] = read_logprobs(int(ids[row]), logprobs, alternatives)
    return tokens, list(rest)

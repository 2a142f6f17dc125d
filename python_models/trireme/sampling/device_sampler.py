"""Samples a whole batch on its device. The host waits only once, for everything that the step gave."""

import math
from collections.abc import Set
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from trireme.kernels.interface import Kernels
from trireme.kernels.sampling import Penalize, Sample, Setting
from trireme.kernels.transfer import download, upload
from trireme.sampling import penalties
from trireme.sampling.batch_settings import BatchSettings
from trireme.sampling.context import SamplingContext
from trireme.sampling.sampler import ModelOutput, Sampled, Sampler, read_logprobs
from trireme.sampling.token_counts import TokenCounts
from trireme.text.answer import Token


class DeviceSampler(Sampler):
    is_on_host = False

    def __init__(self, eos_ids: Set[int], undecodable_ids: list[int], kernels: Kernels) -> None:
        super().__init__(eos_ids)
        self._undecodable = upload(undecodable_ids, kernels.device) if undecodable_ids else None
        self._penalize = kernels.prepare(Penalize())
        self._sample = kernels.prepare(Sample())
        self._settings = BatchSettings()
        self._counts: TokenCounts | None = None

    @torch.inference_mode()
    def sample(self, output: ModelOutput, contexts: list[SamplingContext]) -> Sampled:
        logits = output.logits
        scores = [] if output.prompt_scores is None else [output.prompt_scores]
        if not contexts:
            wait = download(scores[0] if scores else logits.new_empty(0))
            return Sampled(None, lambda: ([], wait()))

        self._settings.update(contexts)
        # For each row that wants log-probabilities, how many alternatives.
        wanted = {row: contexts[row].request.params.top_logprobs for row in self._settings.rows_with_logprobs()}
        if wanted:
            wanted_rows = upload(list(wanted), logits.device)
            logprobs = logits[wanted_rows].log_softmax(1)  # Before any penalty.
        settings = self._process_logits(logits, contexts)
        if self._settings.is_greedy:
            highest, ids = logits.max(dim=1)
        else:
            ids, highest = self._sample(logits, settings)

        # Everything goes to the host in one copy, which `_read` takes apart.
        parts = [ids, highest]
        top_logprobs = min(max(wanted.values(), default=0), logits.shape[1])
        if wanted:
            top_values, top_ids = logprobs.topk(top_logprobs)
            chosen = logprobs.gather(1, ids[wanted_rows, None])
            parts.append(torch.cat([chosen.double(), top_ids.double(), top_values.double()], 1).flatten())
        wait = download(torch.cat([part.double() for part in parts + scores]))
        return Sampled(ids, lambda: _read(wait(), len(contexts), wanted, top_logprobs))

    def _process_logits(self, logits: Tensor, contexts: list[SamplingContext]) -> Tensor:
        """Applies biases, penalties and bans. Returns the settings, on the device."""
        generated = np.array([context.generated for context in contexts])
        table = self._settings.table(generated)
        drafts = None
        if len(penalized := self._settings.rows_with_penalty()):
            self._counts = self._counts or TokenCounts(logits.shape[1], logits.device)
            sequences = (
                np.setdiff1d(penalized, self._settings.rows_with_drafts()) if self._settings.has_drafts else penalized
            )
            own = contexts if len(sequences) == len(contexts) else [contexts[row] for row in sequences.tolist()]
            counts_rows = self._counts.update(own, generated[sequences])
            if self._settings.has_drafts:  # Such a row reads the counts of the last row before it that has none.
                counts_rows = counts_rows[sequences.searchsorted(penalized, "right") - 1]
                drafts = _drafts(contexts, logits.device)
            table[penalized, Setting.COUNTS_ROW] = counts_rows
        settings = upload(table, logits.device, np.float64)

        has_rules = self._settings.has_rules
        if has_rules:
            penalties.add_logit_bias(logits, contexts)
        if len(penalized) and self._counts:
            self._penalize(logits, settings, self._counts.table, drafts)
        # Bans come after the penalties, whose clamping would make -inf finite.
        if self._undecodable is not None:
            logits.index_fill_(1, self._undecodable, -math.inf)
        if has_rules:
            self._ban(logits, contexts)
        penalties.apply_grammars(logits, contexts)
        return settings


def _drafts(contexts: list[SamplingContext], device: torch.device) -> Tensor:
    most = max(len(context.drafts) for context in contexts)
    return upload([context.drafts + [-1] * (most - len(context.drafts)) for context in contexts], device)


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

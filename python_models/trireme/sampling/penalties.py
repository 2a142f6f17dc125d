"""Logit processors that depend on a sequence's history: biases, penalties and bans. They change logits in place."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from trireme.config.request import SamplingParams
from trireme.kernels.transfer import upload
from trireme.sampling.context import SamplingContext

_LARGEST = torch.finfo(torch.float32).max


def has_penalty(params: SamplingParams) -> bool:
    return params.repetition_penalty != 1 or params.presence_penalty != 0 or params.frequency_penalty != 0


def add_logit_bias(logits: Tensor, contexts: Sequence[SamplingContext]) -> None:
    """For all rows at once."""
    if biases := {row: context.request.bias_arrays for row, context in enumerate(contexts) if context.request.bias}:
        size = logits.shape[1]
        places = upload(np.concatenate([row * size + ids for row, (ids, _) in biases.items()]), logits.device)
        amounts = upload(np.concatenate([amounts for _, amounts in biases.values()]), logits.device, np.float32)
        logits.view(-1).index_add_(0, places, amounts)


def apply_repetition_penalty(logits: Tensor, contexts: Sequence[SamplingContext]) -> None:
    """On the tokens of the prompt and of the answer, for all rows at once."""
    places: list[int] = []  # In the flattened logits.
    factors: list[float] = []
    for row, context in enumerate(contexts):
        if (penalty := context.request.params.repetition_penalty) != 1:
            seen = {*context.history, *context.drafts}
            first = row * logits.shape[1]
            places += [first + token for token in seen]
            factors += [penalty] * len(seen)
    if places:
        flat = logits.view(-1)
        index = upload(places, logits.device)
        factor = upload(factors, logits.device, np.float32)
        old = flat[index]
        flat[index] = torch.where(old < 0, old * factor, old / factor).clamp(-_LARGEST, _LARGEST)


def apply_presence_and_frequency_penalties(logits: Tensor, contexts: Sequence[SamplingContext]) -> None:
    """On the tokens of the answer, for all rows at once."""
    places: list[int] = []
    costs: list[float] = []
    for row, context in enumerate(contexts):
        params = context.request.params
        if (params.presence_penalty or params.frequency_penalty) and context.generated:
            counts = Counter(context.last(context.generated))
            first = row * logits.shape[1]
            places += [first + token for token in counts]
            costs += [count * params.frequency_penalty + params.presence_penalty for count in counts.values()]
    if places:
        flat = logits.view(-1)
        index = upload(places, logits.device)
        cost = upload(np.clip(costs, -_LARGEST, _LARGEST), logits.device, np.float32)
        flat[index] = (flat[index] - cost).clamp(-_LARGEST, _LARGEST)


def ban_tokens(logits: Tensor, banned: Mapping[int, Sequence[int]]) -> None:
    """`banned` has some rows' ids."""
    size = logits.shape[1]
    if places := [row * size + token for row, tokens in banned.items() for token in tokens]:
        logits.view(-1).index_fill_(0, upload(places, logits.device), -math.inf)


def apply_grammars(logits: Tensor, contexts: Sequence[SamplingContext]) -> None:
    for row, context in enumerate(contexts):
        if context.grammar:
            if stand_in := context.grammar.stand_in:
                rivals = upload([stand_in.token, *stand_in.instead_of], logits.device)
                logits[row, stand_in.token] = logits[row, rivals].max()
            logits[row].masked_fill_(upload(context.grammar.forbidden(), logits.device, np.bool_), -math.inf)

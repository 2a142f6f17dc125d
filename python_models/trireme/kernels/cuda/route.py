"""Chooses each token's experts, in the Triton language. cuBLAS gives the logits."""

import triton
import triton.language as tl
from torch import Tensor

from trireme.kernels.reference import experts as reference

_TAKEN = tl.constexpr(float("-inf"))
_LEAST_MERIT = tl.constexpr(-3e38)


@triton.jit
def _first_best(merits: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(merits == tl.max(merits), numbers, 1 << 30))


@triton.jit
def _close_groups(merits: tl.tensor, top_groups: tl.tensor, BEST_OF_GROUP: tl.constexpr) -> tl.tensor:
    """Strikes out the experts outside the best groups. `merits` is [groups, experts of a group]."""
    group = tl.arange(0, merits.shape[0])
    worth, best = tl.max(merits, 1, return_indices=True)
    if BEST_OF_GROUP == 2:
        second = tl.max(tl.where(tl.arange(0, merits.shape[1])[None, :] == best[:, None], _TAKEN, merits), 1)
        worth = worth / 2 + second / 2  # The sum of two least merits would overflow.
    is_open = group < 0
    for _ in range(top_groups):
        is_open |= group == _first_best(tl.where(is_open, _TAKEN, worth), group)
    return tl.where(is_open[:, None], merits, _TAKEN)


@triton.jit
def _route(
    logits: tl.tensor, choice_bias: tl.tensor, expert_scales: tl.tensor, routing: tl.tensor,
    groups: tl.tensor, group_size: tl.tensor, top_groups: tl.tensor, top_k: tl.tensor, scale: tl.tensor,
    margin: tl.tensor,
    SOFTMAX: tl.constexpr, BY_LOGITS: tl.constexpr, RENORMALIZE: tl.constexpr, BEST_OF_GROUP: tl.constexpr,
    GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, TOP_K: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, GROUPS)[:, None]
    member = tl.arange(0, GROUP_SIZE)[None, :]
    real = (group < groups) & (member < group_size)
    expert = tl.where(real, group * group_size + member, -1)
    logit = tl.load(logits + row * groups * group_size + expert, mask=real, other=_TAKEN)
    if SOFTMAX:
        scores = tl.exp(logit - tl.max(logit))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(logit)

    merits = logit if BY_LOGITS else scores
    if choice_bias is not None:
        merits += tl.load(choice_bias + expert, mask=real, other=0.0)
    # Even a row of NaNs then chooses real and different experts.
    merits = tl.where(real, tl.where(merits > _LEAST_MERIT, merits, _LEAST_MERIT), _TAKEN)
    if GROUPS > 1:
        merits = _close_groups(merits, top_groups, BEST_OF_GROUP)

    slot = tl.arange(0, TOP_K)
    chosen = tl.zeros([TOP_K], tl.int32)
    weights = tl.zeros([TOP_K], tl.float32)
    for turn in range(top_k):
        best = _first_best(merits, expert)
        chosen = tl.where(slot == turn, best, chosen)
        if margin is not None:
            best_logit = tl.sum(tl.where(expert == best, logit, 0.0))
            is_near = best_logit - logit <= margin * tl.maximum(tl.abs(logit), best_logit)
            weight = 1 / tl.sum(tl.where(is_near & (merits != _TAKEN), tl.exp(logit - best_logit), 0.0))
        else:
            weight = tl.sum(tl.where(expert == best, scores, 0.0))
        weights = tl.where(slot == turn, weight, weights)
        merits = tl.where(expert == best, _TAKEN, merits)
    if RENORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    if expert_scales is not None:
        weights *= tl.load(expert_scales + chosen)
    tl.store(routing + 2 * row * top_k + slot, chosen.to(tl.float32), mask=slot < top_k)
    tl.store(routing + (2 * row + 1) * top_k + slot, weights * scale, mask=slot < top_k)


class Route(reference.Route):
    def _choose(self, logits: Tensor) -> Tensor:
        rule = self.rule
        group_size = logits.shape[1] // rule.groups
        routing = logits.new_empty(len(logits), 2 * rule.top_k)
        _route[(len(logits),)](
            logits, self.choice_bias, self.expert_scales, routing,
            rule.groups, group_size, rule.top_groups, rule.top_k, float(rule.scale), rule.margin,
            SOFTMAX=rule.scoring == "softmax", BY_LOGITS=self.by_logits, RENORMALIZE=rule.renormalize,
            BEST_OF_GROUP=rule.best_of_group, GROUPS=triton.next_power_of_2(rule.groups),
            GROUP_SIZE=triton.next_power_of_2(group_size), TOP_K=triton.next_power_of_2(rule.top_k), num_warps=1,
        )  # fmt: skip
        return routing

"""Random routers and experts, for comparing back ends."""

from dataclasses import replace

import torch

from tests.support.codes import random_codes
from trireme.kernels.experts import ClampedGate, Experts, Route, RoutingRule
from trireme.kernels.operations import AdaptedLinear, Linear, LoraDelta
from trireme.kernels.packed import Packed

EXPERTS, WIDTH, SIZE = 15, 72, 40
ROUTERS = {
    "softmax": (RoutingRule(top_k=3), ()),
    "one of a sigmoid": (RoutingRule(top_k=1, scoring="sigmoid"), ()),
    "all, renormalized": (RoutingRule(top_k=EXPERTS, renormalize=True), ("bias", "expert_scales")),
    "groups": (RoutingRule(top_k=5, scoring="sigmoid", groups=5, top_groups=2, scale=2.5), ("choice_bias",)),
    "groups by their best": (RoutingRule(top_k=4, groups=3, top_groups=2, best_of_group=1), ()),
    "a bias on the logits": (RoutingRule(top_k=2, scoring="sigmoid", bias_on_logits=True), ("choice_bias",)),
    "a margin": (RoutingRule(top_k=3, margin=0.25), ()),
}
CLAMPS = {"clamped": ClampedGate(0.7, 1.702), "clamped after SiLU": ClampedGate(0.3, after_silu=True)}
KINDS = ("gated", "some of them", *CLAMPS, "scaled inputs, no gate", "quantized", "each in its own way")


def route(kind):
    """Small whole numbers make the logits exact, given `whole_numbers` as inputs. Two experts always tie."""
    rule, vectors = ROUTERS[kind]
    torch.manual_seed(0)
    weight = whole_numbers(EXPERTS, WIDTH) / 64
    weight[1] = weight[0]
    return Route(rule, weight, **{name: torch.randn(EXPERTS) / 4 for name in vectors})


def whole_numbers(*shape):
    return torch.randint(-4, 5, shape).float()


def routing(tokens, top_k=3):
    """Expert 2 is busy, and the last one idle."""
    merits = torch.rand(tokens, EXPERTS - 1)
    merits[:, 2] += 0.5
    return torch.cat([merits.topk(top_k).indices.float(), torch.rand(tokens, top_k)], dim=1)


def experts(kernels, kind, dtype):
    """The same weights on every call, and such that the dtype holds them exactly."""
    generator = torch.Generator().manual_seed(1)
    clamped = CLAMPS.get(kind)

    def dense(*shape):
        return (torch.randn(*shape, generator=generator) / 8).to(dtype).float()

    def packed(number, outputs, inputs, bits="4 bits with zeros", scattered=False):
        codes = random_codes(bits, outputs, inputs, scattered)
        return Packed.of(replace(codes, values=codes.values.roll(number, 0)))

    def matrices(number):
        if clamped:
            return Linear(dense(2 * SIZE, WIDTH), dense(2 * SIZE)), Linear(dense(WIDTH, SIZE), dense(WIDTH))
        if kind == "scaled inputs, no gate":
            return Linear(dense(SIZE, WIDTH), None, "relu2"), Linear(dense(WIDTH, SIZE))
        if kind == "quantized":
            return Linear(packed(number, 2 * SIZE, WIDTH), None, "silu", True), Linear(packed(number, WIDTH, SIZE))
        if kind == "each in its own way" and number % 3:
            pieces = [packed(number, SIZE, WIDTH, scattered=True), packed(number, SIZE, WIDTH, "8 bits")]
            return AdaptedLinear(pieces, [LoraDelta(None)], "silu", True), Linear(packed(number, WIDTH, SIZE))
        return Linear(dense(2 * SIZE, WIDTH), None, "silu", True), Linear(dense(WIDTH, SIZE))

    own = range(2, 7) if kind in ("some of them", "each in its own way") else range(EXPERTS)
    gate_up, down = zip(*([kernels.prepare(matrix) for matrix in matrices(number)] for number in own), strict=True)
    return kernels.prepare(Experts(gate_up, down, own.start, kind == "scaled inputs, no gate", clamped))

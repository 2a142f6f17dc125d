"""Runs prompts through the engine, then has transformers score the same tokens."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trireme.config.options import ModelOptions
from trireme.preflight.check import check, fetch
from trireme.preflight.oracle import load_oracle

if TYPE_CHECKING:
    from trireme.llm import LLM

log = logging.getLogger(__name__)

PROMPTS = (
    "Once upon a time",
    "translate English to German: The house is wonderful.",
    "def fibonacci(n):\n",
    "The three banks of oars on a trireme were pulled by about 170 rowers, who sat",
)
# What rounding alone can do to a log-probability. A wrong weight or setting does far more.
_TOLERANCES = {"float32": 5e-3, "float16": 0.5, "bfloat16": 1.5}


@dataclass(frozen=True)
class Comparison:
    prompt: str
    tokens: int
    agreeing: int  # How many are transformers' choice too, given the same tokens before them.
    error: float  # The largest difference in log-probability.
    passed: bool


def compare(
    engine: "type[LLM]", options: ModelOptions, prompts: Sequence[str], max_tokens: int
) -> tuple[str, list[Comparison]]:
    """Returns the dtype, and a comparison for each prompt. The two models run in turn, so only one need fit.

    transformers does not quantize while loading. With --quantize, the differences are its cost, and all pass.
    """
    setup = fetch(options, refresh=True)
    dtype = str(check(setup).dtype)
    tokenizer = setup.tokenizer()
    limits = setup.limits
    inventory = setup.inventory()
    tolerance = math.inf if inventory and inventory.scheme else _TOLERANCES[dtype]
    if inventory and inventory.weights.formats():  # Their libraries round the dequantized weights to 16 bits.
        tolerance = max(tolerance, _TOLERANCES["float16"])
    if setup.bundle.named:
        log.warning("Only the base is compared. To compare an adapter, give it as --model-id.")
    max_tokens = min(max_tokens, limits.max_total_tokens // 2)
    longest = min(limits.max_input_tokens, limits.max_total_tokens - max_tokens)
    ids = [tokenizer.encode(prompt, add_special_tokens=True)[-longest:] for prompt in prompts]
    with engine(**vars(setup.options)) as llm:
        outputs = llm.generate(ids, max_tokens=max_tokens)
    model = load_oracle(setup, dtype)
    results = []
    for prompt, prompt_ids, output in zip(prompts, ids, outputs, strict=True):
        logprobs = _score(model, prompt_ids, output.token_ids, setup.spec.sequence_rules.decoder_start)
        theirs = logprobs[range(len(logprobs)), output.token_ids]
        logprobs[:, tokenizer.undecodable_ids(limits.vocab_size)] = float("-inf")
        error = float((theirs - theirs.new_tensor(output.logprobs)).abs().max())
        shortfall = logprobs.amax(1) - theirs  # How much likelier transformers finds its own choice.
        passed = max(error, float(shortfall.max())) <= tolerance
        results.append(Comparison(prompt, len(theirs), int((shortfall == 0).sum()), error, passed))
    return dtype, results


def _score(model: Any, prompt: list[int], answer: list[int], decoder_start: int | None) -> Any:
    """[answer, vocabulary] log-probabilities."""
    import torch

    inputs = {"input_ids": prompt + answer[:-1]}
    if decoder_start is not None:
        inputs = {"input_ids": prompt, "decoder_input_ids": [decoder_start, *answer[:-1]]}
    with torch.no_grad():
        logits = model(**{name: torch.tensor([ids], device=model.device) for name, ids in inputs.items()}).logits
    return logits[0, -len(answer) :].float().log_softmax(-1)

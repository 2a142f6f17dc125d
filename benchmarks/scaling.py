"""Measures what scheduling and detokenizing cost for each token, as prompts and the queue grow tenfold.

The real engine core runs with a model that does nothing. Tokens are those of prompts and answers together, as each is
scheduled; detokenizing is for each token of an answer.
"""

import gc
import random
import time
from statistics import median

import torch
from torch import Tensor

from trireme.config.options import ModelOptions
from trireme.config.request import Limits, Request, SamplingParams
from trireme.engine.core import Engine
from trireme.engine.messages import Submit
from trireme.kvcache.layout import CacheLayout
from trireme.kvcache.manager import KVCacheManager
from trireme.kvcache.specs import PagedKV
from trireme.preflight.setup import prepare
from trireme.sampling.context import SamplingContext
from trireme.sampling.sampler import ModelOutput, Sampled, Sampler
from trireme.scheduler.chunk import Chunk
from trireme.scheduler.scheduler import Scheduler
from trireme.scheduler.sequence import SequenceRules
from trireme.text.answer import Answer, Token
from trireme.text.tokenizer import Tokenizer

PROMPT, QUEUE, NEW_TOKENS, BATCH = 512, 128, 128, 16
CASES = {"usual": (PROMPT, QUEUE), "10x prompt": (10 * PROMPT, QUEUE), "10x queue": (PROMPT, 10 * QUEUE)}
CASES["both"] = (10 * PROMPT, 10 * QUEUE)
PARAMS = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, stop_words=("never this",), stream=True)


class Counting(Sampler):
    """Ignores the logits, and counts upwards."""

    def sample(self, output: ModelOutput, contexts: list[SamplingContext]) -> Sampled:
        return Sampled(None, lambda: ([Token(1001 + context.generated) for context in contexts], []))


def costs(tokenizer: Tokenizer, length: int, depth: int) -> tuple[float, float, float]:
    """Microseconds: for a scheduled token, for a token of a step that only decodes, and for detokenizing one."""
    chance = random.Random(0)
    requests = [Request(chance.choices(range(100, 9000), k=length), PARAMS, []) for _ in range(depth)]
    nothing = ModelOutput(torch.empty(0))
    decoding = False

    def run(chunks: list[Chunk], sampled: Tensor | None) -> ModelOutput:
        nonlocal decoding
        decoding = all(len(chunk.tokens) == 1 for chunk in chunks)
        return nothing

    budget = 4 * length  # It grows with the prompts, so that as many requests decode in a step.
    blocks = BATCH * (length + NEW_TOKENS) // 32
    cache = KVCacheManager(CacheLayout([PagedKV(1, 1)]), [blocks], 32, retained=128)
    sampler = Counting(set())
    limits = Limits(length, length + NEW_TOKENS, 49152)
    engine = Engine(Scheduler(cache, budget, depth), run, sampler, tokenizer, SequenceRules(), limits, False)
    began, steady = time.process_time(), []
    for number, request in enumerate(requests):
        engine.submit(Submit(str(number), request))
    while not engine.idle:
        before, updates = time.process_time(), engine.step()
        steady += [(time.process_time() - before) / len(updates)] if decoding else []
    scheduled, began = (time.process_time() - began) / depth / (length + NEW_TOKENS), time.process_time()
    answers = [Answer(tokenizer, request) for request in requests]
    for id in range(1000, 1000 + NEW_TOKENS):
        for answer in answers:
            answer.extend([Token(id)], [], finish_reason="")
    return 1e6 * scheduled, 1e6 * median(steady), 1e6 * (time.process_time() - began) / depth / NEW_TOKENS


def main() -> None:
    tokenizer = prepare(ModelOptions()).tokenizer()
    gc.freeze()  # As an engine process does.
    runs = [{name: costs(tokenizer, *sizes) for name, sizes in CASES.items()} for _ in range(5)]
    print("Microseconds a token  prompt  queue  scheduling  decode step  detokenizing")
    for name, (length, depth) in CASES.items():
        scheduled, steady, text = map(median, zip(*(run[name] for run in runs), strict=True))
        print(f"{name:20}{length:8}{depth:7}{scheduled:12.2f}{steady:13.1f}{text:14.1f}")


if __name__ == "__main__":
    main()

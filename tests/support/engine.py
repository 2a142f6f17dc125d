"""The engine in the test's own process, where it starts at once and can be watched."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

import pytest

from tests.support import tiny
from trireme.config.options import ModelOptions
from trireme.config.request import SamplingParams
from trireme.engine.messages import Submit
from trireme.preflight.check import fetch
from trireme.runtime.messages import Launch
from trireme.runtime.startup import make_engine, start_rank


@dataclass
class Output:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: str = ""
    error: str = ""
    cached_tokens: int = field(default=0, compare=False)


PROMPTS = tiny.prompts(1, 25, 70)
FIELDS = {"max_tokens": 12, "ignore_eos": True}


def expected_of(model):
    return [tiny.greedy(model, prompt, FIELDS["max_tokens"], eos_token_id=None) for prompt in PROMPTS]


def assert_agree(outputs, expected):
    for output, (tokens, logprobs) in zip(outputs, expected, strict=True):
        assert output.token_ids == tokens
        assert output.logprobs == pytest.approx(logprobs, abs=5e-4)


def assert_serves(folder, model, **flags):
    """On both kinds of kernels, on one shard and on two. Returns the oracle's answers."""
    expected = expected_of(model)
    for kernels, shards in (("auto", 1), ("auto", 2), ("reference", 2)):
        engine = LocalEngine(folder, dtype="float32", kernels=kernels, num_shard=shards, **flags)
        assert_agree(engine.generate(PROMPTS, **FIELDS), expected)
    return expected


class LocalEngine:
    """Its ranks are threads, which spares a test the seconds that each process takes to import torch."""

    def __init__(self, folder, **flags):
        setup = fetch(ModelOptions.parse({"model_id": folder, **flags}))
        size = flags.get("num_shard", 1)
        self._each = ThreadPoolExecutor(size).map if size > 1 else map
        # The kernels' thread pool takes one caller at a time.
        one_core = patch("trireme.host.available_cores", lambda: 1) if size > 1 else nullcontext()
        with open(os.memfd_create("ranks")) as memory, one_core:
            launch = Launch.of(setup, size)
            launch.shared_memory = memory.fileno()
            self._ranks = list(self._each(partial(start_rank, launch), range(size)))
        self.rank = self._ranks[0]
        self.steps = []
        self.engine = make_engine(launch, self.rank, self._run)
        self.tokenizer = setup.tokenizer()

    def generate(self, prompts, each=None, **fields):
        """A prompt is ids, or the fields that make one. `each` holds further fields for each prompt."""
        outputs = {}
        for number, prompt in enumerate(prompts):
            self.submit(str(number), prompt, **fields | (each[number] if each else {}))
            outputs[str(number)] = Output()
        while not self.engine.idle:
            for update in self.engine.step():
                output = outputs[update.id]
                output.finish_reason, output.error = update.finish_reason, update.error
                output.prompt_logprobs += [token.logprob for token in update.prompt_logprobs]
                output.cached_tokens += update.cached_tokens
                if update.token:
                    output.token_ids.append(update.token.id)
                    output.logprobs.append(update.token.logprob)
        return list(outputs.values())

    def submit(self, id, prompt, **fields):
        values = (prompt if isinstance(prompt, dict) else {"input_ids": prompt}) | {"return_log_probs": True} | fields
        request = self.tokenizer.tokenize(SamplingParams.parse(values), self.rank.limits).admit(self.rank.limits)
        self.engine.submit(Submit(id, request))
        return request

    def _run(self, chunks, sampled):
        self.steps.append([(chunk.start, len(chunk.tokens)) for chunk in chunks])
        result, *_ = self._each(
            lambda rank: rank.runner.run(chunks, None if rank is not self.rank else sampled), self._ranks
        )
        return result

"""Serves a tiny random model of every causal LM in transformers and every native multimodal one, and compares the two.

With no arguments it tries them all and rewrites docs/architectures.md. It exits 1 if any is served wrong,
or if a native family is refused or left to the fallback.
"""

import multiprocessing
import random
import re
import sys
import tempfile
import textwrap
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from tiny_models import VOCABULARY, save_tokenizer, tiny_model
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from trireme.checkpoint.config import Config
from trireme.checkpoint.files import tokenizer_files
from trireme.config.errors import LoadError
from trireme.config.options import ModelOptions
from trireme.config.request import Request, SamplingParams
from trireme.engine.messages import Submit
from trireme.models.fallback.describe import describe
from trireme.models.fallback.spec import FallbackSpec, read_description
from trireme.models.families.registry import FAMILIES
from trireme.preflight.check import check
from trireme.preflight.setup import prepare
from trireme.runtime.messages import Launch
from trireme.runtime.startup import make_engine, start_rank
from trireme.text.tokenizer import converted

PAGE = Path(__file__).parents[1] / "docs/architectures.md"
PROMPT_LENGTHS, NEW_TOKENS, TOLERANCE = (1, 19, 70), 8, 2e-3
UNTRIED = "untried", "the survey cannot build a small one that transformers runs"
HEADINGS = {
    "native": "Native",
    "fallback": "Served by the fallback",
    "refused": "Refused",
    "untried": "Not tried",
    "wrong": "Served wrong",
}


def describe_here(config: Config, trust_remote_code: bool, foreign_setting: str = "") -> FallbackSpec:
    """As the product's, less a child process and its five seconds of imports."""
    family = config.get("model_type", str)
    return read_description(family, Config(describe(config.path.parent, family, str(trust_remote_code)), config.path))


def attempt(model_type: str, tokenizer: Path) -> tuple[str, str]:
    """One of HEADINGS, and a reason."""
    generator = random.Random(0)
    prompts = [generator.choices(range(2, VOCABULARY), k=length) for length in PROMPT_LENGTHS]
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("trireme.models.fallback.spec.ask_transformers", describe_here),
    ):
        try:
            model = tiny_model(model_type)
            assert logprobs(model, prompts[1]).isfinite().all()
            model.save_pretrained(folder)
        except Exception as error:
            print(f"{model_type}: {error!r}"[:200], file=sys.stderr)
            return UNTRIED if model_type in FAMILIES else judge_default_config(model_type, Path(folder))
        try:
            flags = {"model_id": folder, "tokenizer": tokenizer, "dtype": "float32", "max_batch_prefill_tokens": 24}
            served_by, answers = serve(
                ModelOptions.parse(flags), converted(tokenizer_files(tokenizer), "llama"), prompts
            )
        except LoadError as error:
            print(f"{model_type}: {error}"[:300], file=sys.stderr)
            return "refused", summarise(str(error))
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = logprobs(model, prompt + [token.id for token in answer[:-1]])[-NEW_TOKENS:]
        for token, row in zip(answer, expected, strict=True):
            if not max(abs(token.logprob - row[token.id]), row[:VOCABULARY].max() - row[token.id]) <= TOLERANCE:
                return "wrong", f"log-probability {token.logprob:.4f}, not {row[token.id]:.4f}"
    return "native" if served_by == "trireme" else "fallback", ""


def judge_default_config(model_type: str, folder: Path) -> tuple[str, str]:
    """Without a model to try, its full-sized config may still be refused."""
    try:
        transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
        describe(folder, model_type, "False")
    except LoadError as error:
        return "refused", summarise(str(error))
    except Exception as error:
        print(f"{model_type}: {error!r}"[:200], file=sys.stderr)
    return UNTRIED


def serve(options: ModelOptions, tokenizer: Path, prompts: list[list[int]]) -> tuple[str, list[list[Any]]]:
    setup = prepare(options)
    report = check(setup)
    launch = Launch(replace(setup.options, max_concurrent_requests=4), setup.limits, setup.bundle, tokenizer)
    rank = start_rank(launch, 0)
    engine, answers = make_engine(launch, rank, rank.runner.run), defaultdict(list)
    fields = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, return_log_probs=True)
    for number, prompt in enumerate(prompts):
        engine.submit(Submit(str(number), Request(prompt, fields, []).admit(rank.limits)))
    while not engine.idle:
        for update in engine.step():
            answers[update.id].append(update.token)
    return report.served_by, [answers[str(number)] for number in range(len(prompts))]


def logprobs(model: Any, ids: list[int]) -> Any:
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)


def summarise(message: str) -> str:
    """The cause, without what is particular to one checkpoint."""
    cause = re.sub(r"^Cannot (serve|use) .*?: ", "", message).split(". ")[0]
    cause = re.sub(r"layers of type .*, and", "layers that are not attention, and", cause)
    cause = re.sub(r" by \S+ of their spread", "", cause)
    return "it fails on our attention" if cause.startswith("it fails with") else re.sub(r" \(.*", "", cause)


def isolated(model_type: str, tokenizer: Path) -> tuple[str, str]:
    """In a child, so that no architecture's global state or crash reaches the next."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            return pool.apply_async(attempt, (model_type, tokenizer)).get(timeout=120)
        except Exception as error:
            return "wrong", repr(error)[:200]


def page(results: dict[str, tuple[str, str]]) -> str:
    text = (
        "# Architectures\n\n"
        f"{len(results)} architectures of transformers {transformers.__version__}, by `model_type`: all of its causal "
        "language models, and the multimodal ones whose text model is served natively. "
        "`benchmarks/survey_architectures.py` writes this page. It builds a tiny random model of each, and serves "
        f"three prompts in one batch, in chunks, in float32. A model counts as served if every log-probability is "
        f"within {TOLERANCE} of transformers' and every token is its choice. Each has its default kinds of layer; "
        "a checkpoint with others may be refused. T5 and legacy Falcon are native too: see "
        "[checkpoints](checkpoints.md).\n"
    )
    text = "\n\n".join(textwrap.fill(part, 120, break_on_hyphens=False) for part in text.split("\n\n")) + "\n"
    for outcome, heading in HEADINGS.items():
        groups = defaultdict(list)
        for name, (result, reason) in results.items():
            if result == outcome:
                groups[reason].append(f"`{name}`")
        if groups:
            text += f"\n## {heading} ({sum(map(len, groups.values()))})\n"
        for reason, names in groups.items():
            lead = f"Because {reason}: " if reason else ""
            text += "\n" + textwrap.fill(lead + ", ".join(names) + ".", 120, break_on_hyphens=False) + "\n"
    return text


def all_model_types() -> list[str]:
    return sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *(FAMILIES.keys() & MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES)})


def failures(results: dict[str, tuple[str, str]]) -> list[str]:
    return [
        name
        for name, (outcome, _) in results.items()
        if outcome == "wrong" or (name in FAMILIES and outcome in ("fallback", "refused"))
    ]


def main(model_types: list[str]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = {}
    with tempfile.TemporaryDirectory() as tokenizer:
        save_tokenizer(Path(tokenizer))
        transformers.AutoModelForCausalLM  # noqa: B018  Imported once, for every child.
        import trireme.models.fallback.model  # noqa: F401

        for model_type in model_types or all_model_types():
            results[model_type] = isolated(model_type, Path(tokenizer))
            print(model_type, *results[model_type], flush=True)
    if not model_types:
        PAGE.write_text(page(results))
    if failed := failures(results):
        sys.exit(f"Served wrong, or not natively though they have a family: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])

"""What can be settled about a model from its configs, before any weight is read. No torch here."""

from dataclasses import dataclass, replace
from pathlib import Path

from trireme import host
from trireme.checkpoint.files import is_local, locate, tokenizer_files
from trireme.errors import LoadError
from trireme.models.families import read_spec
from trireme.models.spec import Spec
from trireme.options import ModelOptions
from trireme.request import Limits
from trireme.text.tokenizer import converted


@dataclass(frozen=True)
class Setup:
    options: ModelOptions  # With absolute paths, and the token limits filled in.
    spec: Spec
    limits: Limits
    folder: Path
    tokenizer: Path


def prepare(options: ModelOptions, *, weights: bool = False, refresh: bool = False) -> Setup:
    """Checks the flags against the config, then fetches what is missing, the weights only if asked."""
    folder = locate(options.model_id, options.revision, refresh=refresh)
    spec = read_spec(folder)
    limits = _limits(options, spec)
    if (options.num_shard or 1) > spec.heads:
        raise LoadError(
            f"--num-shard is {options.num_shard}, but the model has only {spec.heads} attention heads to share "
            f"out. Use at most {spec.heads} shards."
        )
    tokenizer_folder = locate(options.tokenizer, refresh=refresh) if options.tokenizer else folder
    tokenizer = converted(tokenizer_files(tokenizer_folder), spec.family)
    if weights:
        folder = locate(options.model_id, options.revision, weights=True)
    options = replace(
        options,
        model_id=str(folder) if is_local(options.model_id) else options.model_id,
        tokenizer=str(tokenizer_folder) if options.tokenizer and is_local(options.tokenizer) else options.tokenizer,
        max_input_tokens=limits.max_input_tokens,
        max_total_tokens=limits.max_total_tokens,
    )
    return Setup(options, spec, limits, folder, tokenizer)


def shard_count(setup: Setup) -> int:
    """Left open in a model repository, which may be served on another machine than it was built on."""
    options = setup.options
    if options.num_shard or options.sharded == "false":
        return options.num_shard or 1
    gpus = host.visible_gpus() if options.kernels in ("auto", "reference") else 0
    if options.sharded == "true" and gpus < 2:
        raise LoadError(f"--sharded true needs two or more GPUs, and there are {gpus}. Set --num-shard instead.")
    return min(max(gpus, 1), setup.spec.heads)


def _limits(options: ModelOptions, spec: Spec) -> Limits:
    cache = options.max_batch_total_tokens
    total = options.max_total_tokens or min(spec.context, cache or spec.context)
    if total > spec.context and spec.rope is None:
        raise LoadError(
            f"--max-total-tokens is {total}, but the model's position table has {spec.context} rows. "
            f"Use at most {spec.context}."
        )
    if cache and cache < total:
        raise LoadError(
            f"--max-batch-total-tokens {cache} cannot hold one request of --max-total-tokens {total}. "
            "Raise the first or lower the second."
        )
    longest = options.max_input_tokens or max(total - 1, 1)
    if longest >= total:
        raise LoadError(
            f"A prompt of --max-input-tokens {longest} leaves no room for an answer within --max-total-tokens "
            f"{total}. Lower the first or raise the second."
        )
    return Limits(longest, total, spec.vocab_size)

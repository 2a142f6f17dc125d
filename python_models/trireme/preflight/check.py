"""Says whether and how a checkpoint would load, from its configs and headers alone. No torch here."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from trireme import host
from trireme.checkpoint.bundle import Inventory
from trireme.checkpoint.config import read_json
from trireme.checkpoint.weights import Weights
from trireme.config.errors import LoadError
from trireme.config.options import ModelOptions
from trireme.models.transformer import Transformer, TransformerSpec
from trireme.preflight.memory import Memory, estimate_memory, gigabytes
from trireme.preflight.setup import Setup, prepare
from trireme.preflight.vision import NO_TOWER
from trireme.text.tokenizer import Tokenizer

_NCCL_BYTES = 48 << 20  # Of shared memory, for each rank.


@dataclass(frozen=True)
class Report:
    model_id: str
    family: str
    served_by: str  # "trireme", or "transformers" for the fallback.
    shards: int
    max_input_tokens: int
    max_total_tokens: int
    dtype: str | None  # This and the memory are unknown without the headers.
    memory: Memory | None
    notes: list[str]

    def raise_if_unfit(self) -> None:
        if (memory := self.memory) and not memory.fits:
            raise LoadError(
                f"Too little memory for {self.model_id}: in {self.dtype} with --num-shard {self.shards}, "
                f"a shard's weights take {gigabytes(memory.weights)} and it has {gigabytes(memory.free)} free on the "
                f"{memory.device}, which must hold a cache too. {memory.fix}"
            )


def check(setup: Setup) -> Report:
    """Raises LoadError for every obstacle but memory, which is in the report, and those of check_tokenizer()."""
    shards = setup.shards()
    inventory = setup.inventory()
    gpus = setup.gpus()
    local_shards = shards // setup.options.nnodes
    if 0 < gpus < local_shards:
        raise host.too_few_gpus(local_shards, gpus)
    if gpus and local_shards > 1 and os.environ.get("NCCL_SHM_DISABLE") != "1":
        host.require_shared_memory(local_shards * _NCCL_BYTES, f"NCCL on {local_shards} GPUs")
    setup.bundle.eos_token_ids()  # Refuses a broken generation_config.json.

    dtype = memory = None
    notes = ["tensors and memory are checked after the download: the Hub does not give these files' headers"]
    if inventory:
        notes = [*_account_for_tensors(setup, inventory), *inventory.describe()]
        dtype = resolve_dtype(setup.options, inventory.weights, gpus > 0)
        memory = estimate_memory(setup, inventory, dtype, shards, gpus)
    adapters = [f"adapter_id {name} is {source.name}" for name, source in setup.bundle.named.items()]
    return Report(
        model_id=setup.options.model_id,
        family=setup.spec.family,
        served_by="trireme" if isinstance(setup.spec, TransformerSpec) else "transformers",
        shards=shards,
        max_input_tokens=setup.limits.max_input_tokens,
        max_total_tokens=setup.limits.max_total_tokens,
        dtype=dtype,
        memory=memory,
        notes=[*setup.bundle.notes, *notes, *adapters, *_notes_on_formats(setup), *_notes_on_images(setup, inventory)],
    )


def check_tokenizer(setup: Setup) -> Tokenizer:
    """Loads it as a server does. That takes seconds the first time, so it comes after the other checks."""
    try:
        return setup.tokenizer()
    except LoadError:
        for file in setup.tokenizer_files:  # transformers does not say which file it could not read.
            _require_readable(file)
        raise
    except (TypeError, RecursionError) as error:  # transformers passes some values on without looking at them.
        raise LoadError(
            f"Cannot use the chat template or the settings of the tokenizer in {setup.tokenizer_files[0].parent} "
            f"({error}). Fix them in tokenizer_config.json or the template's file, or pass --tokenizer."
        ) from None


def _require_readable(file: Path) -> None:
    if file.suffix == ".json":
        read_json(file)
    if file.suffix in (".json", ".jinja", ".txt"):
        try:
            file.read_bytes().decode()
        except UnicodeError:
            raise LoadError(f"{file} is not text in UTF-8. Fix the file or download it again.") from None


def fetch(options: ModelOptions, *, refresh: bool = False) -> Setup:
    """Gets a checkpoint ready to load. What can be refused is refused before the weights are downloaded."""
    setup = prepare(options, refresh=refresh, with_weights=True)
    report = check(setup)
    report.raise_if_unfit()
    check_tokenizer(setup)
    setup.bundle.base.download_weights()
    if report.memory is None:
        check(setup).raise_if_unfit()
    return setup


def resolve_dtype(options: ModelOptions, weights: Weights, on_gpu: bool) -> str:
    """What --dtype auto means for these weights."""
    if options.dtype != "auto":
        return options.dtype
    return "bfloat16" if on_gpu and weights.dtype() == "float32" else weights.dtype()


def _notes_on_images(setup: Setup, inventory: Inventory | None) -> list[str]:
    """Only for a family that could take them."""
    if not (setup.spec.vision or setup.spec.vision_error):
        return []
    lacks_tower = inventory and not inventory.tower
    return [setup.limits.image_refusal or (NO_TOWER if lacks_tower else "it takes images")]


def _notes_on_formats(setup: Setup) -> list[str]:
    """How tool calls and reasoning are read. Converting a tokenizer takes seconds, so only if it may have either."""
    templates = [file.read_bytes() for file in setup.tokenizer_files if file.stem.endswith(("template", "config"))]
    templates += [file.read_bytes() for file in setup.tokenizer_files if file.suffix == ".jinja"]
    templates.append((setup.chat_template or "").encode())
    has_flags = (setup.options.tool_call_parser, setup.options.reasoning_parser) != ("auto", "auto")
    if has_flags or any(re.search(rb"(?i)tool|think", template) for template in templates):
        return check_tokenizer(setup).formats.notes()
    return []


def _account_for_tensors(setup: Setup, inventory: Inventory) -> list[str]:
    """Finds every tensor that is needed, and refuses any that is not. Returns what it took to match them."""
    spec = setup.spec
    weights = inventory.weights
    if isinstance(spec, TransformerSpec):
        Transformer(spec, inventory)
        for adapter in filter(None, inventory.adapters):
            adapter.account_for_unused(spec.harmless, spec.towers)
        weights.account_for_unused(spec.harmless)
        return list(dict.fromkeys(weights.notes))
    cannot = f"transformers runs {spec.family} models for Trireme, and so they cannot"
    if weights.formats():
        raise LoadError(f"{cannot} be {min(weights.formats())}. Use the unquantized one, with --quantize int8 or int4.")
    if setup.bundle.named:
        raise LoadError(f"{cannot} take --lora-adapters. Serve one adapter, as --model-id.")
    if (own := inventory.adapters[0]) and (expert := own.module_like(r".*\.experts\..*")):
        raise LoadError(f"{cannot} adapt {expert}, an expert. Merge the adapter with PEFT's merge_and_unload().")
    return ["tensors and logits are checked while loading, by transformers"]

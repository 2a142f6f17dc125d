"""A base checkpoint together with the adapters that are served on it. It does not import torch."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

from trireme.checkpoint import files
from trireme.checkpoint.adapter import Adapter
from trireme.checkpoint.adapter_config import AdapterConfig
from trireme.checkpoint.config import eos_token_ids
from trireme.checkpoint.names import in_towers
from trireme.checkpoint.quantized.formats import Quantization
from trireme.checkpoint.quantized.formats.gguf import GGUF
from trireme.checkpoint.quantized.settings import Scheme, for_vocabulary, scheme_to_apply
from trireme.checkpoint.source import Source
from trireme.checkpoint.tower import StoredTower
from trireme.checkpoint.weights import Weights
from trireme.config.errors import LoadError
from trireme.config.options import ModelOptions


class _GgufWeights(Weights):
    _config = "GGUF metadata"
    _if_wrong = _if_unused = "Convert the model again, or serve the checkpoint that it was converted from."

    def dtype(self) -> str:
        """A quantized GGUF file does not say what it was made from. Nearly every model is trained in bfloat16."""
        return "bfloat16" if self.formats() else super().dtype()


@dataclass(frozen=True)
class Inventory:
    """The tensors of the base and of each adapter, listed from their headers. Weights are planned from it."""

    weights: Weights
    adapters: list[Adapter | None]  # By adapter number. 0 is what a request without adapter_id gets.
    scheme: Scheme | None  # To quantize to while loading.
    expert_parallel: bool = False  # Ranks get whole experts, and not a slice of each.
    tower: StoredTower | None = None  # If images are served, and the checkpoint has a tower for them.

    def describe(self) -> list[str]:
        """Notes on quantization and merging, for the log. A stored scheme is known only once weights are planned."""
        notes = [f"stored as {scheme}" for scheme in self.weights.schemes()[:1]]
        if self.weights.formats() == {GGUF.method}:  # A file mixes several types.
            notes = [f"stored in GGUF's {', '.join(scheme.name for scheme in self.weights.schemes())}"]
        if self.scheme:
            tables = for_vocabulary(self.scheme) or "unquantized"
            notes = [f"quantized while loading to {self.scheme}; the embedding and the head are {tables}"]
        if self.adapters[0]:
            notes.append("the adapter stays unmerged over quantized weights" if notes else "the adapter is merged")
        return notes


@dataclass(frozen=True)
class Bundle:
    """Where the base and its adapters are, as --model-id, --base-model and --lora-adapters say."""

    base: Source
    adapter: Source | None = None  # If --model-id is one.
    named: dict[str, Source] = field(default_factory=dict)  # From --lora-adapters.
    notes: tuple[str, ...] = ()  # For the log and `trireme check`.

    @classmethod
    def find(cls, options: ModelOptions, refresh: bool) -> Self:
        """Fetches configs, tokenizers and adapters, but not the base's weights."""
        code = options.trust_remote_code
        source = Source.find(options.model_id, options.revision, refresh=refresh, code=code)
        notes = []
        if files.present(source.folder / files.ADAPTER_CONFIG):
            if options.base_model or not source.has_full_weights():
                if options.requests_choose_adapters:
                    raise LoadError(
                        f"--model-id {options.model_id} is itself an adapter. Give its base as --model-id, and add it "
                        "to --lora-adapters."
                    )
                base = _base_of(source, options.base_model, refresh, code)
                notes.append(f"a LoRA adapter on {base.name}")
                if not files.has_tokenizer(source.folder):
                    notes.append(
                        "the adapter has no vocabulary file, so the tokenizer and chat template are the base's"
                    )
                return cls(base, source.as_adapter(), notes=tuple(notes))
            notes.append(
                "it has full weights and an adapter; the full weights are served, taken to be merged already. "
                "To apply the adapter instead, pass --base-model with what it should be applied to"
            )
        elif options.base_model:
            raise LoadError(f"--base-model is for adapters, and {source.name} has no {files.ADAPTER_CONFIG}. Drop it.")
        named = {
            name: Source.find(place, revision, refresh=refresh).as_adapter()
            for name, (place, revision) in options.named_adapters().items()
        }
        for name, adapter in named.items():
            if files.has_tokenizer(adapter.folder):
                notes.append(f"{name} has its own tokenizer, but is served with the base's, its chat template and EOS")
        return cls(source, None, named, tuple(notes))

    def vocab_size(self, base: int) -> int:
        """The served vocabulary's size, given the base's. Only an adapter that is served alone may resize it."""
        for name, source in self.named.items():
            require_vocabulary(name, Adapter(source), base)
        return (self.adapter and Adapter(self.adapter).vocab_size()) or base

    def eos_token_ids(self) -> set[int]:
        return eos_token_ids(self.base.folder) | (eos_token_ids(self.adapter.folder) if self.adapter else set())

    def inventory(
        self,
        options: ModelOptions,
        towers: Collection[str] = (),
        renames: Mapping[str, str] = {},
        served_towers: Collection[str] = (),
    ) -> Inventory | None:
        """None if the weights are on the Hub, and it does not give their headers.

        Its `weights` are without `towers`. Those among them that are served are its `tower`.
        """
        quantize = options.quantize
        quantization = Quantization("", [GGUF()]) if self.base.gguf else Quantization.read(self.base.folder, quantize)
        if (headers := self.base.headers()) is None:
            return None
        served = [tensor for tensor in headers if in_towers(tensor.name, served_towers)]
        ignored_towers = set(towers).difference(served_towers)
        ignored = [tensor.name for tensor in headers if in_towers(tensor.name, ignored_towers)]
        headers = [tensor for tensor in headers if not in_towers(tensor.name, towers)]
        weights = (_GgufWeights if self.base.gguf else Weights)(self.base.name, quantization.gather(headers), renames)
        if ignored:
            weights.note_ignored(ignored, "only text and images are served" if served else "only text is served")
        if quantization.method and not weights.formats() and quantization.method != quantize:
            weights.notes.append(f"the config says {quantization.method}, but the weights are not quantized")
        if self.base.gguf and weights.formats() and quantize:
            raise LoadError(f"Cannot load {self.base.name} with --quantize {quantize}: it is quantized. Drop the flag.")
        scheme = scheme_to_apply(quantize, weights.formats(), self.base.name, weights.example())
        own = Adapter(self.adapter, renames) if self.adapter else None
        named = [Adapter(source, renames, alone=False) for source in self.named.values()]
        tower = StoredTower(self.base.name, served, quantization, self.adapter) if served else None
        return Inventory(weights, [own, *named], scheme, options.enable_expert_parallel, tower)


def require_vocabulary(name: str, adapter: Adapter, base: int) -> None:
    """For an adapter that is served beside its base."""
    if (size := adapter.vocab_size() or base) != base:
        raise LoadError(
            f"The adapter {name} has a vocabulary of {size} tokens and the base one of {base}, so they cannot "
            f"share a server. Serve it alone, with --model-id {adapter.place}."
        )


def _base_of(adapter: Source, given: str | None, refresh: bool, code: bool) -> Source:
    """Finds the base that --base-model gives, or else the one that the adapter's config names."""
    if given:
        return Source.find(given, refresh=refresh, code=code)
    config = AdapterConfig.open(adapter.folder)
    fix = "Pass --base-model with the base's Hub id or folder."
    if not (name := config.get("base_model_name_or_path", str, "")):
        raise config.error(f"it does not name its base. {fix}")
    if adapter.repo and files.is_local(name):
        raise LoadError(f"The adapter {adapter.name} names a folder on the trainer's machine as its base. {fix}")
    if not os.path.exists(name) and os.path.isdir(adapter.folder / name):
        name = str((adapter.folder / name).resolve())
    try:
        return Source.find(name, config.get("revision", str, None), refresh=refresh, code=code)
    except LoadError as error:
        raise LoadError(f"Cannot find {name}, the base of the adapter {adapter.name}. {fix} ({error})") from None

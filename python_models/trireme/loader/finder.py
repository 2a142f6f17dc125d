"""Finds the stored tensors behind a module's name, in the base checkpoint and in one adapter. No torch here."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, takewhile

from trireme.checkpoint.adapter import Adapter, Lora
from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.formats import Quantized
from trireme.checkpoint.quantized.settings import INT4, INT8, Scheme, for_vocabulary
from trireme.checkpoint.weights import Weights
from trireme.config.errors import LoadError
from trireme.loader.plan import Part


@dataclass(frozen=True)
class Vocabulary:
    """The token embedding and the language-model head. Each may be stored under any of several module names."""

    embedding: tuple[str, ...]
    head: tuple[str, ...]
    size: int  # The base's. An adapter may have changed it.
    width: int
    tied: bool


@dataclass(frozen=True)
class PartFinder:
    """Every method returns a whole tensor as a Part, or raises LoadError if it is missing or has another shape."""

    weights: Weights
    adapter: Adapter | None = None
    scheme: Scheme | None = None  # To quantize projections to, if they are not quantized yet.
    prefix: str = ""  # Goes before each name that is asked for.
    stored_loras: Mapping[str, str] = field(default_factory=dict)  # See Planner.shared_by_layers.

    def tensor(self, name: str, *shape: int, rows: range | None = None) -> Part:
        return Part(self.whole(name, shape), range(shape[0]) if rows is None else rows)

    def whole(self, name: str, shape: tuple[int, ...]) -> Stored:
        """The adapter's copy if it has one, and otherwise the base's."""
        name = self.prefix + name
        stored = self.weights.find(name, shape)
        return self._saved([name], shape) or stored

    def optional_vector(self, name: str, size: int) -> Stored | None:
        name = self.prefix + name
        return self.weights.find(name, (size,)) if name in self.weights else None

    def projection(
        self, module: str, outputs: int, inputs: int, transposed: bool = False, spared_by: Collection[Scheme] = ()
    ) -> Part:
        """A linear layer's weight. It is stored as [inputs, outputs] if `transposed`, as GPT-2's Conv1D is.

        The schemes in `spared_by` leave it unquantized.
        """
        module = self.prefix + module
        name = f"{module}.weight"
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        scheme = None if self.scheme in spared_by else self.scheme
        stored = self.weights.find(name, shape, quantized=(outputs, inputs))
        lora = self._stored_lora(module, outputs, inputs) or self._lora([module], outputs, inputs)
        if saved := self._saved([name], shape):
            # QLoRA trains such a module unquantized, so bitsandbytes' schemes leave it so.
            return Part(saved, range(outputs), None, transposed, scheme if scheme in (INT8, INT4) else None, lora)
        if isinstance(stored, Quantized):
            return Part(stored, range(outputs), None, False, stored.scheme, lora)
        return Part(stored, range(outputs), None, transposed, scheme, lora)

    def position_table(self, module: str, positions: int, width: int) -> Part:
        part = self.tensor(f"{module}.weight", positions, width)
        return replace(part, lora=self._lora([self.prefix + module], positions, width, embedding=True))

    def integers(self, name: str, size: int) -> Stored:
        """The base's. No adapter can replace it."""
        return self.weights.find_integers(self.prefix + name, (size,))

    def sharded_table(self, module: str, rows: int, width: int, own: range) -> tuple[Part, ...]:
        """These rows of the base's table, which is stored whole or as shard_0, shard_1 and so on."""
        module = self.prefix + module
        if self.adapter and self.adapter.module_like(re.escape(module)):
            raise LoadError(
                f"The adapter {self.adapter.place} adapts {module}, and that table cannot take a LoRA. Merge it with "
                "PEFT's merge_and_unload(), or train it without that module."
            )
        shards = [*takewhile(self.weights.__contains__, (f"{module}.shard_{number}.weight" for number in count()))]
        heights = {name: self.weights.stored_rows(name) for name in shards} or {f"{module}.weight": rows}
        if sum(heights.values()) != rows:
            raise LoadError(
                f"The {len(shards)} shards of {module} have {sum(heights.values())} rows, but config.json calls for "
                f"{rows}. Check that none is missing, and that the config and the weights belong together."
            )
        parts = []
        start = 0
        for name, height in heights.items():
            stored = self.weights.find(name, (height, width), quantized=(height, width))
            scheme = stored.scheme if isinstance(stored, Quantized) else for_vocabulary(self.scheme)
            parts.append(Part(stored, range(max(own.start - start, 0), min(own.stop - start, height)), scheme=scheme))
            start += height
        _check_table_formats(module, parts)
        return tuple(part for part in parts if part.rows)

    def embedding(self, vocabulary: Vocabulary, module: str | None = None) -> Part:
        """`module` says which of the embedding's names is meant, where an adapter may change each differently."""
        table, head = self._tied_pair(vocabulary)
        aliases = vocabulary.embedding + (vocabulary.head if table is head else ())
        return self._table(vocabulary, table, (module,) if module else vocabulary.embedding, aliases, embedding=True)

    def head(self, vocabulary: Vocabulary) -> Part:
        table, head = self._tied_pair(vocabulary)
        aliases = vocabulary.embedding if table is head else ()
        return self._table(vocabulary, head, vocabulary.head, aliases, embedding=False)

    def _tied_pair(self, vocabulary: Vocabulary) -> tuple[Stored, Stored]:
        shape = (vocabulary.size, vocabulary.width)
        return self.weights.find_tied(_weights(vocabulary.embedding), _weights(vocabulary.head), shape, vocabulary.tied)

    def _table(
        self, vocabulary: Vocabulary, stored: Stored, modules: Sequence[str], aliases: Sequence[str], embedding: bool
    ) -> Part:
        size = (self.adapter and self.adapter.vocab_size()) or vocabulary.size
        shape = (size, vocabulary.width)
        stored = self._saved(_weights(modules), shape, _weights(aliases)) or stored
        if self.adapter and stored.shape != shape:
            raise LoadError(
                f"The adapter {self.adapter.place} has a vocabulary of {size} tokens, but {modules[0]} only in "
                f"the base, for {stored.shape[0]}. Save it with save_embedding_layers=True."
            )
        lora = self._lora(modules, size, vocabulary.width, embedding)
        scheme = stored.scheme if isinstance(stored, Quantized) else for_vocabulary(self.scheme)
        # An embedding's LoRA is always merged, and quantizing the sum would drown it.
        return Part(stored, range(size), scheme=None if lora and embedding else scheme, lora=lora)

    def _saved(self, names: Sequence[str], shape: tuple[int, ...], tied: Sequence[str] = ()) -> Stored | None:
        """The adapter's own full copy of a tensor, as PEFT's modules_to_save makes."""
        return self.adapter.saved(names, shape, tied) if self.adapter else None

    def _stored_lora(self, module: str, outputs: int, inputs: int) -> Lora | None:
        """One that is a part of the base checkpoint."""
        if not (pair := self.stored_loras.get(module)):
            return None
        rank, *_ = self.weights.shape(f"{pair}.0.weight") or (0,)
        a = self.weights.find(f"{pair}.0.weight", (rank, inputs))
        b = self.weights.find(f"{pair}.1.weight", (outputs, rank))
        return Lora(a, b, scale=1.0, magnitude=None, bias=None, embedding=False)

    def _lora(self, modules: Sequence[str], outputs: int, inputs: int, embedding: bool = False) -> Lora | None:
        return self.adapter.lora(modules, outputs, inputs, embedding) if self.adapter else None


def _check_table_formats(module: str, parts: Sequence[Part]) -> None:
    """A table that is only looked up has one layout: floats, or codes of one byte with no zero points."""
    quantized = [part.stored for part in parts if isinstance(part.stored, Quantized)]
    kinds = {(stored.format, stored.scheme, stored.marker.dtype) for stored in quantized}
    if quantized and (len(quantized) < len(parts) or len(kinds) > 1 or quantized[0].format != "fp8"):
        raise LoadError(
            f"{module} in {quantized[0].file} is quantized as {quantized[0].format}, and can only be read if it is all "
            "floats or all FP8 of one kind. Quantize the checkpoint again without that table."
        )


def _weights(modules: Sequence[str]) -> list[str]:
    return [f"{module}.weight" for module in modules]

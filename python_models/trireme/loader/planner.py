"""Turns what a family asks for into the leaves of a plan, for one rank and one adapter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from trireme.checkpoint.adapter import Adapter, Lora
from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.formats import Quantized
from trireme.checkpoint.quantized.settings import INT4, INT8, Scheme, for_vocabulary
from trireme.checkpoint.weights import Weights
from trireme.config.errors import LoadError
from trireme.distributed.partition import share
from trireme.loader.plan import MatrixPlan, NormPlan, Part


@dataclass(frozen=True)
class Outputs:
    """Some of the outputs of a stored projection."""

    module: str
    total: int
    wanted: range


@dataclass(frozen=True)
class Planner:
    weights: Weights
    rank: int = 0
    ranks: int = 1
    adapter: Adapter | None = None
    scheme: Scheme | None = None  # For projections that are not yet quantized.
    transposed: bool = False  # Projections are stored [inputs, outputs], as GPT-2's Conv1D does.

    def share(self, total: int) -> range:
        return share(total, self.rank, self.ranks)

    def sparing(self, *schemes: Scheme) -> Self:
        """For matrices that these schemes leave unquantized. The code books spare what they do in transformers."""
        return replace(self, scheme=None) if self.scheme in schemes else self

    def tensor(self, name: str, *shape: int, rows: range | None = None) -> Part:
        stored = self.weights.find(name, shape)
        return Part(self._saved([name], shape) or stored, range(shape[0]) if rows is None else rows)

    def norm(self, module: str, size: int, eps: float, centered: bool = False, offset: float = 0.0) -> NormPlan:
        weight = self.tensor(f"{module}.weight", size)
        return NormPlan(size, weight, self.tensor(f"{module}.bias", size) if centered else None, eps, centered, offset)

    def vocabulary(
        self, embedding: Sequence[str], head: Sequence[str], size: int, width: int, tied: bool, readers: int = 0
    ) -> list[MatrixPlan]:
        """This rank's rows of the embedding and of the head. Equal plans are loaded once.

        The names are aliases, unless `readers` says that the last so many are modules with a plan each.
        `size` is the base's, which an adapter may have changed.
        """
        tables, heads = ([f"{module}.weight" for module in modules] for modules in (embedding, head))
        table, output = self.weights.find_tied(tables, heads, (size, width), tied)
        shape, shared = ((self.adapter and self.adapter.vocab_size()) or size, width), table is output
        modules = [[name] for name in embedding[-readers:]] if readers else [embedding]
        return [
            *(MatrixPlan((self._table(table, each, shape, tables + heads * shared, True),)) for each in modules),
            MatrixPlan((self._table(output, head, shape, tables * shared, False),)),
        ]

    def outputs(self, parts: Sequence[Outputs], inputs: int, biased: bool = False, **options: Any) -> MatrixPlan:
        """One matrix from several projections of the same input."""
        weight = tuple(replace(self._projection(p.module, p.total, inputs), rows=p.wanted) for p in parts)
        bias = tuple(self.tensor(f"{p.module}.bias", p.total, rows=p.wanted) for p in parts if biased)
        return MatrixPlan(weight, bias, **options)

    def inputs(
        self, module: str, total: int, wanted: range, outputs: int, biased: bool = False, **options: Any
    ) -> MatrixPlan:
        """A projection of this rank's share of its inputs. The ranks' results are summed, so one holds the bias."""
        weight = replace(self._projection(module, outputs, total), columns=wanted)
        bias = (self.tensor(f"{module}.bias", outputs),) if biased else ()
        return MatrixPlan((weight,), bias if self.rank == 0 else (), adds_bias=self.rank == 0, **options)

    def divided(self, plan: MatrixPlan, names: Sequence[str]) -> MatrixPlan:
        """AutoAWQ saves what an activation's outputs are divided by, on their way into this matrix."""
        [part] = plan.parts
        for name in filter(self.weights.__contains__, names):
            part = replace(part, divisors=self.weights.find(name, (len(replace(part, columns=None).inputs),)))
        return replace(plan, parts=(part,))

    def whole(self, module: str, outputs: int, inputs: int) -> MatrixPlan:
        return self.outputs([Outputs(module, outputs, range(outputs))], inputs)

    def positions(self, module: str, count: int, width: int) -> MatrixPlan:
        part = self.tensor(f"{module}.weight", count, width)
        return MatrixPlan((replace(part, lora=self._lora([module], count, width, True)),))

    def _saved(self, names: Sequence[str], shape: tuple[int, ...], tied: Sequence[str] = ()) -> Stored | None:
        return self.adapter.saved(names, shape, tied) if self.adapter else None

    def _lora(self, modules: Sequence[str], outputs: int, inputs: int, embedding: bool = False) -> Lora | None:
        return self.adapter.lora(modules, outputs, inputs, embedding) if self.adapter else None

    def _projection(self, module: str, outputs: int, inputs: int) -> Part:
        name, shape = f"{module}.weight", (inputs, outputs) if self.transposed else (outputs, inputs)
        stored = self.weights.find(name, shape, quantized=(outputs, inputs))
        lora = self._lora([module], outputs, inputs)
        if saved := self._saved([name], shape):  # QLoRA trains these unquantized.
            scheme = self.scheme if self.scheme in (INT8, INT4) else None
            return Part(saved, range(outputs), None, self.transposed, scheme, lora)
        if isinstance(stored, Quantized):
            return Part(stored, range(outputs), None, False, stored.scheme, lora)
        return Part(stored, range(outputs), None, self.transposed, self.scheme, lora)

    def _table(
        self, stored: Stored, modules: Sequence[str], shape: tuple[int, int], tied: Sequence[str], embedding: bool
    ) -> Part:
        stored = self._saved([f"{module}.weight" for module in modules], shape, tied) or stored
        if self.adapter and stored.shape != shape:
            raise LoadError(
                f"The adapter {self.adapter.place} has a vocabulary of {shape[0]} tokens, but {modules[0]} only in "
                f"the base, for {stored.shape[0]}. Save it with save_embedding_layers=True."
            )
        lora = self._lora(modules, shape[0], shape[1], embedding)
        scheme = stored.scheme if isinstance(stored, Quantized) else for_vocabulary(self.scheme)
        # An embedding's LoRA is always merged, and quantizing the sum would drown it.
        return Part(stored, self.share(shape[0]), scheme=None if lora and embedding else scheme, lora=lora)


def scaled(heads: range, size: int) -> range:
    """The rows of these heads."""
    return range(heads.start * size, heads.stop * size)

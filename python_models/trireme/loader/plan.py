"""A plan says which slices of which stored tensors make one of a rank's weights. No torch here.

`trireme check` measures the same plans that the loader follows, so the two cannot disagree.
"""

import math
from dataclasses import dataclass

from trireme.checkpoint.adapter import Lora
from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.settings import Scheme
from trireme.kernels.operations import Activation


@dataclass(frozen=True)
class Part:
    """Some rows and columns of a stored tensor, after any transposing."""

    stored: Stored
    rows: range
    columns: range | None = None  # None is all of them.
    transposed: bool = False
    scheme: Scheme | None = None  # Set if it is to be held quantized. Its LoRA then stays unmerged.
    lora: Lora | None = None
    divisors: Stored | None = None  # One for each input, which the weight is divided by.
    index: int | None = None  # Which expert's it is, if the stored tensor is a stack of them all.

    @property
    def inputs(self) -> range:
        """Its columns, spelt out."""
        shape = self.stored.shape if self.index is None else self.stored.shape[1:]
        shape = shape[::-1] if self.transposed else shape
        return range(math.prod(shape[1:])) if self.columns is None else self.columns

    def nbytes(self, itemsize: int) -> int:
        """As a weight by itself, which is held in float32."""
        return 4 * len(self.rows) * len(self.inputs)


@dataclass(frozen=True)
class MatrixPlan:
    """A matrix whose rows are these parts, stacked. So fused and interleaved projections all end in one layout."""

    parts: tuple[Part, ...]
    bias: tuple[Part, ...] = ()
    activation: Activation = "none"
    gated: bool = False
    overflows_float16: bool = False
    spare_inputs: int = 0  # Columns of zeros to add, for inputs that it should ignore.
    adds_bias: bool = True  # Where the ranks' results are summed, only one of them adds the bias.
    bias_scale: float = 1.0

    def nbytes(self, itemsize: int) -> int:
        return self.base_bytes(itemsize) + self.lora_bytes(itemsize, merged=True)

    def base_bytes(self, itemsize: int) -> int:
        width = len(self.parts[0].inputs)
        row_bytes = [part.scheme.row_bytes(width) if part.scheme else width * itemsize for part in self.parts]
        return sum(len(part.rows) * size for part, size in zip(self.parts, row_bytes, strict=True))

    def lora_bytes(self, itemsize: int, merged: bool) -> int:
        """If `merged`, only the LoRAs of quantized parts are held apart."""
        loras = {part.lora for part in self.parts if part.lora and (part.scheme or not merged)}
        inputs = len(self.parts[0].inputs)
        outputs = sum(len(part.rows) for part in self.parts)
        return sum(lora.a.shape[0] for lora in loras) * (inputs + outputs) * itemsize


@dataclass(frozen=True)
class SharedMatrixPlan:
    """A matrix that is held once for all adapters, with each one's LoRA and bias beside it."""

    plans: tuple[MatrixPlan, ...]  # One for each adapter.

    def nbytes(self, itemsize: int) -> int:
        return self.plans[0].base_bytes(itemsize) + sum(plan.lora_bytes(itemsize, merged=False) for plan in self.plans)


@dataclass(frozen=True)
class HeadwisePlan:
    """A matrix for each head, cut from one part whose rows run head by head. It is held in floating point."""

    part: Part
    heads: int
    rows: range  # Those of each head's rows that are its matrix.
    transposed: bool  # The matrix maps from the part's outputs to its inputs.

    def nbytes(self, itemsize: int) -> int:
        return self.heads * len(self.rows) * len(self.part.inputs) * itemsize


@dataclass(frozen=True)
class NormPlan:
    size: int
    weight: Part | None  # None is all ones.
    bias: Part | None
    eps: float
    centered: bool
    offset: float = 0.0  # Added to the stored weight.

    def nbytes(self, itemsize: int) -> int:
        return 4 * self.size


@dataclass(frozen=True)
class NGramPlan:
    """One rank's rows of a table of hashed n-grams, and the integers of its hash. See kernels/ngrams.py."""

    parts: tuple[Part, ...]  # Stacked, they are its rows. All have one scheme, of 8 bits, or none.
    first_row: int
    all_rows: int  # Of all ranks.
    multipliers: Stored
    sizes: Stored
    offsets: Stored
    separator: int

    def nbytes(self, itemsize: int) -> int:
        width = len(self.parts[0].inputs)
        scheme = self.parts[0].scheme
        row_bytes = width + 4 * math.ceil(width / scheme.group) if scheme else width * itemsize
        return sum(len(part.rows) for part in self.parts) * row_bytes


AdapterPlan = MatrixPlan | HeadwisePlan | NormPlan | NGramPlan  # What a layer plans for each adapter.
KernelPlan = AdapterPlan | SharedMatrixPlan

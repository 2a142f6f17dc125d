"""Quantization schemes, and which one --quantize asks for. It does not import torch."""

from dataclasses import dataclass

from trireme.checkpoint.quantized.codes import ceil_div
from trireme.config.errors import LoadError


@dataclass(frozen=True)
class Scheme:
    """How a matrix is quantized: enough to know its size in memory."""

    name: str
    bits: int
    group: int  # How many inputs share a scale.
    group_bytes: int  # The size of that scale, plus its zero point or minimum if it has one.
    super_group: int = 0  # How many inputs share a second level of scales, if there is one.
    super_bytes: int = 0  # The size of those.

    def row_bytes(self, inputs: int) -> int:
        """The memory that one output takes. The kernels pad a row to a multiple of 32 codes."""
        codes = ceil_div(inputs, 32) * 32 * self.bits // 8
        super_groups = ceil_div(inputs, self.super_group) if self.super_group else 0
        return codes + ceil_div(inputs, self.group) * self.group_bytes + super_groups * self.super_bytes

    def __str__(self) -> str:
        return f"{self.name} ({self.bits} bits, groups of {self.group})"


INT8 = Scheme("int8", bits=8, group=128, group_bytes=2)
INT4 = Scheme("int4", bits=4, group=32, group_bytes=4)
NF4 = Scheme("nf4", bits=4, group=64, group_bytes=4)
FP4 = Scheme("fp4", bits=4, group=64, group_bytes=4)
# The values of --quantize that quantize a floating-point checkpoint while it loads.
_WHILE_LOADING = {
    "int8": INT8,
    "eetq": INT8,
    "bitsandbytes": INT8,
    "int4": INT4,
    "bitsandbytes-nf4": NF4,
    "bitsandbytes-fp4": FP4,
}
_STORED_FLOATS = {"fp8", "mxfp4", "nvfp4"}  # compressed-tensors can hold these, so that flag suits them too.


def for_vocabulary(scheme: Scheme | None) -> Scheme | None:
    """The scheme of the embedding and the LM head, given that of the layers.

    These two lose the most accuracy in 4 bits, so int4 keeps them in int8. NF4 and FP4 leave them unquantized, as
    bitsandbytes does and as QLoRA adapters were trained.
    """
    return INT8 if scheme in (INT8, INT4) else None


def scheme_to_apply(flag: str | None, stored: set[str], place: str, example: str) -> Scheme | None:
    """The scheme to quantize to while loading, if any. Refuses a --quantize that contradicts the checkpoint.

    `stored` names the checkpoint's quantized formats. `place` and `example`, one of its matrices, are for errors.
    """
    if flag is None or flag in stored or (flag == "compressed-tensors" and stored & _STORED_FLOATS):
        return None
    if stored:
        raise LoadError(
            f"Cannot load {place} with --quantize {flag}: its weights are already quantized, as {min(stored)}. "
            f"Drop the flag, or use --quantize {min(stored)}."
        )
    if flag not in _WHILE_LOADING:
        raise LoadError(
            f"Cannot load {place} with --quantize {flag}: its weights are not {flag.upper()}-quantized ({example}). "
            "Drop the flag, or use --quantize int4 or int8 to quantize while loading."
        )
    return _WHILE_LOADING[flag]

"""Reads rows of a stored quantized matrix as Codes, whatever its format. No weight changes its value."""

from collections.abc import Callable

from torch import Tensor

from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.codes import Codes, span
from trireme.checkpoint.quantized.formats import Quantized


def unpack(stored: Quantized, rows: range, view: Callable[[Stored], Tensor]) -> Codes:
    """`view` maps a stored tensor into memory, as `Reader.view` does."""
    tensors = {suffix: view(member) for suffix, member in stored.members.items()}
    if stored.expert is not None:
        tensors = {suffix: stack[stored.expert] if stack.dim() else stack for suffix, stack in tensors.items()}
    consecutive = span(rows)
    codes = stored.stored_format.decode(stored, tensors, consecutive)
    return codes.rows(range(0, len(consecutive), rows.step))

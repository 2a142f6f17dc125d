"""The tensors of a vision tower, in a checkpoint and in its adapter. It does not import torch."""

import math
from dataclasses import dataclass

from trireme.checkpoint.adapter import Adapter
from trireme.checkpoint.headers import FLOATS, Stored
from trireme.checkpoint.quantized.formats import Quantization
from trireme.checkpoint.source import Source
from trireme.checkpoint.weights import Weights

TOWER_RENAMES = {r"^vision_tower\.vision_model\.": "vision_tower."}  # transformers 4 had one more level there.
_PACKED_BYTES = {"I32": 4, "U32": 4}  # Other types of quantized codes have one.


@dataclass(frozen=True)
class StoredTower:
    """Nothing here is checked until the tower is loaded, so that a tower at fault leaves the text model served."""

    place: str  # The checkpoint's folder or Hub id, for errors.
    tensors: list[Stored]
    quantization: Quantization
    adapter_source: Source | None  # If --model-id is an adapter.

    def weights(self) -> Weights:
        return Weights(self.place, self.quantization.gather(self.tensors), TOWER_RENAMES)

    def adapter(self) -> Adapter | None:
        return Adapter(self.adapter_source, TOWER_RENAMES) if self.adapter_source else None

    def nbytes(self, itemsize: int) -> int:
        """In memory, where floats have `itemsize` bytes, and quantized weights stay quantized."""
        return sum(
            math.prod(tensor.shape) * (itemsize if tensor.dtype in FLOATS else _PACKED_BYTES.get(tensor.dtype, 1))
            for tensor in self.tensors
        )

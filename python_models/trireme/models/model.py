"""What the engine asks of a loaded model, native or not."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from trireme.distributed.group import Group
from trireme.kernels.interface import Kernels
from trireme.kvcache.layout import CacheLayout
from trireme.models.inputs import Inputs
from trireme.models.spec import ModelSpec


class Model(Protocol):
    """One rank's part of a model. Its methods expect `kernels.using_adapters` to say whose their rows are."""

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def kernels(self) -> Kernels: ...

    @property
    def group(self) -> Group: ...

    @property
    def cache_layout(self) -> CacheLayout:
        """The true one. A fallback's spec has only an estimate."""

    def allocate_cache(self, blocks: Sequence[int], max_length: int) -> None:
        """Makes a cache with so many blocks in each pool, in place of any earlier one."""

    def forward(self, inputs: Inputs, rows: Tensor | None) -> Tensor:
        """These rows of the last hidden states, or all of them. They are the same on every rank."""

    def decode(self, inputs: Inputs) -> Tensor:
        """The logits of all rows, as `forward` and `logits` give them."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary] in float32."""

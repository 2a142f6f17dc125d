"""What a block expects of its mixer and of its feed-forward.

Each kind of layer is two classes. Its spec is the data that a family fills in from the config. The spec builds
the module, which plans one rank's weights and has the forward pass.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from trireme.kvcache.specs import CacheSpec
from trireme.layers.rope_config import Rope
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch, Kernels
    from trireme.layers.biases import PositionBiases


@dataclass(frozen=True)
class CacheBinding:
    """What a mixer is given once the weights are loaded and the cache is allocated."""

    kernels: Kernels
    cache: Tensor  # This layer's part of every block. For a RecurrentState it is [blocks, floats].
    biases: PositionBiases
    index_cache: Tensor | None = None  # [blocks, elements], for a PagedKV with an index.


class Output(Protocol):
    """A layer's last step, such as a RowParallelLinear. It ends by adding up the ranks' results."""

    reduces: bool  # A block that makes the all-reduce itself turns this off.


class Mixer(Protocol):
    """Mixes information between the tokens of a sequence, and keeps what it needs of earlier ones in a cache."""

    @property
    def output(self) -> Output: ...

    def bind(self, binding: CacheBinding) -> None:
        """Prepares the kernels that use the cache. It is called again if the cache is allocated again."""

    def __call__(self, hidden: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor: ...


class MixerSpec(Protocol):
    @property
    def cache_spec(self) -> CacheSpec: ...

    @property
    def rope(self) -> Rope | None:
        """The rotary embedding whose angles it wants in its batch."""

    @property
    def shardable(self) -> tuple[int, str]:
        """How many there are of what ranks split among them, and what that is, such as (32, "attention heads")."""

    def build(self, planner: Planner, hidden_size: int) -> Mixer: ...


class FeedForward(Protocol):
    """Transforms each token by itself."""

    @property
    def output(self) -> Output: ...

    def __call__(self, hidden: Tensor, residual: Tensor | None = None) -> Tensor: ...


class FeedForwardSpec(Protocol):
    def build(self, planner: Planner, hidden_size: int) -> FeedForward: ...

"""A block is norms, a mixer and a feed-forward. There is a class for each way of joining them to the residual stream.

Every addition is passed down as `residual`, so that the kernel before it can make it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from trireme.kernels.operations import Multiply
from trireme.layers.interfaces import FeedForward, FeedForwardSpec, MixerSpec
from trireme.layers.norm import NormSpec
from trireme.loader.planner import PlannedKernel, Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """A family whose block is like none of the styles subclasses this, and builds its own Block."""

    prefix: str = ""  # Goes before the names of all its modules, such as "layers.3.".
    style: Literal["pre_norm", "post_norm", "sandwich", "parallel", "normed_residual"] = "pre_norm"  # See the classes.
    mixer: MixerSpec
    mixer_norm: NormSpec | None  # Only a pre-norm or a sandwich block can do without.
    mlp: FeedForwardSpec | None = None  # Only a pre-norm block can do without.
    mlp_norm: NormSpec | None = None
    output_norms: tuple[NormSpec, NormSpec] | None = None  # A sandwich block's: after the mixer, and after the MLP.
    residual_scale: float = 1.0  # Multiplies both branches of a pre-norm or sandwich block, before they are added.

    def build(self, planner: Planner, hidden_size: int) -> Block:
        style = _STYLES[self.style] if self.mlp else MixerBlock
        if self.residual_scale != 1:
            assert style in (PreNormBlock, SandwichBlock), f"{style.__name__} has no residual_scale"
            style = ScaledBlock
        return style(self, planner.at(self.prefix), hidden_size)


@dataclass(frozen=True)
class Sublayer:
    """x + mlp(norm(x)), as a layer of its own."""

    prefix: str  # The whole prefix of its modules' names.
    norm: NormSpec
    mlp: FeedForwardSpec


@dataclass(frozen=True, kw_only=True)
class ChainBlockSpec(BlockSpec):
    """For a model whose layers have one module each: a layer with a mixer, and those without one that follow it."""

    followed_by: tuple[Sublayer, ...] = ()

    def build(self, planner: Planner, hidden_size: int) -> Block:
        return ChainBlock(self, planner.at(self.prefix), hidden_size)


class Block:
    def __init__(self, spec: BlockSpec, planner: Planner, hidden_size: int) -> None:
        self.spec = spec
        self.mixer_norm = spec.mixer_norm.build(planner, hidden_size) if spec.mixer_norm else _no_norm
        self.mixer = spec.mixer.build(planner, hidden_size)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError


class MixerBlock(Block):
    """A pre-norm block with no feed-forward, as in Mamba."""

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self.mixer(self.mixer_norm(hidden), batch, residual=hidden)


class ChainBlock(MixerBlock):
    """A pre-norm mixer, and then any number of pre-norm feed-forwards, as in Nemotron-H."""

    def __init__(self, spec: ChainBlockSpec, planner: Planner, hidden_size: int) -> None:
        super().__init__(spec, planner, hidden_size)
        self.sublayers: list[tuple[PlannedKernel, FeedForward]] = []
        for sublayer in spec.followed_by:
            own = planner.at(sublayer.prefix)
            self.sublayers.append((sublayer.norm.build(own, hidden_size), sublayer.mlp.build(own, hidden_size)))

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        hidden = super().forward(hidden, batch)
        for norm, mlp in self.sublayers:
            hidden = mlp(norm(hidden), residual=hidden)
        return hidden


class BlockWithMLP(Block):
    def __init__(self, spec: BlockSpec, planner: Planner, hidden_size: int) -> None:
        super().__init__(spec, planner, hidden_size)
        assert spec.mlp
        self.mlp_norm = spec.mlp_norm.build(planner, hidden_size) if spec.mlp_norm else _no_norm
        self.mlp: FeedForward = spec.mlp.build(planner, hidden_size)


class PreNormBlock(BlockWithMLP):
    """x + f(norm(x)), as in GPT-2 and Llama."""

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        hidden = self.mixer(self.mixer_norm(hidden), batch, residual=hidden)
        return self.mlp(self.mlp_norm(hidden), residual=hidden)


class PostNormBlock(BlockWithMLP):
    """norm(x + f(x)), as in the first transformer and OPT-350m."""

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        hidden = self.mixer_norm(self.mixer(hidden, batch, residual=hidden))
        return self.mlp_norm(self.mlp(hidden, residual=hidden))


class NormedResidualBlock(BlockWithMLP):
    """norm(x) + f(norm(x)), which is an option of BLOOM's."""

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        normed = self.mixer_norm(hidden)
        hidden = self.mixer(normed, batch, residual=normed)
        normed = self.mlp_norm(hidden)
        return self.mlp(normed, residual=normed)


class SandwichBlock(BlockWithMLP):
    """x + output_norm(f(norm(x))), as in Gemma 2."""

    def __init__(self, spec: BlockSpec, planner: Planner, hidden_size: int) -> None:
        super().__init__(spec, planner, hidden_size)
        assert spec.output_norms, "a sandwich block needs output_norms"
        self.mixer_output_norm: PlannedKernel = spec.output_norms[0].build(planner, hidden_size)
        self.mlp_output_norm: PlannedKernel = spec.output_norms[1].build(planner, hidden_size)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        mixed = self.mixer(self.mixer_norm(hidden), batch)
        hidden = self.mixer_output_norm(mixed, residual=hidden)
        transformed = self.mlp(self.mlp_norm(hidden))
        return self.mlp_output_norm(transformed, residual=hidden)


class ScaledBlock(BlockWithMLP):
    """x + residual_scale * f(norm(x)), as in Granite. With output_norms, they come before the scale."""

    def __init__(self, spec: BlockSpec, planner: Planner, hidden_size: int) -> None:
        super().__init__(spec, planner, hidden_size)
        self.mixer_output_norm = spec.output_norms[0].build(planner, hidden_size) if spec.output_norms else _no_norm
        self.mlp_output_norm = spec.output_norms[1].build(planner, hidden_size) if spec.output_norms else _no_norm
        self._scale = planner.operation(lambda _: Multiply(spec.residual_scale))

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        mixed = self.mixer_output_norm(self.mixer(self.mixer_norm(hidden), batch))
        hidden = self._scale.kernel(mixed, None, hidden)
        transformed = self.mlp_output_norm(self.mlp(self.mlp_norm(hidden)))
        return self._scale.kernel(transformed, None, hidden)


class ParallelBlock(BlockWithMLP):
    """x + mixer(norm(x)) + mlp(norm(x)), as in GPT-NeoX and Falcon. Without an `mlp_norm`, both share one norm."""

    def __init__(self, spec: BlockSpec, planner: Planner, hidden_size: int) -> None:
        super().__init__(spec, planner, hidden_size)
        # One all-reduce serves both branches.
        self._all_reduce = planner.all_reduce if planner.ranks > 1 else None
        self.mixer.output.reduces = False
        self.mlp.output.reduces = False

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        normed = self.mixer_norm(hidden)
        mlp_input = self.mlp_norm(hidden) if self.spec.mlp_norm else normed
        if not self._all_reduce:
            return self.mlp(mlp_input, residual=self.mixer(normed, batch, residual=hidden))
        partial_sum = self.mlp(mlp_input, residual=self.mixer(normed, batch))
        return self._all_reduce.kernel(partial_sum, hidden)


def _no_norm(x: Tensor) -> Tensor:
    return x


_STYLES: dict[str, type[Block]] = {
    "pre_norm": PreNormBlock,
    "post_norm": PostNormBlock,
    "normed_residual": NormedResidualBlock,
    "sandwich": SandwichBlock,
    "parallel": ParallelBlock,
}

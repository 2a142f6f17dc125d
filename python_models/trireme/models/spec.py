"""What the engine knows of any model. Nothing that a spec imports brings in torch."""

from dataclasses import dataclass, field
from typing import Any

from trireme.checkpoint.bundle import Inventory
from trireme.loader.plan import combine
from trireme.loader.planner import Planner

# transformers' names for the activations that the kernels have.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class State:
    """What a sequence keeps in the cache. By default: keys and values for each token, in any chunks."""

    recurrent: bool = False  # One block, whatever its length.
    # The prompt goes through an encoder in one piece and keeps whole blocks; this token then starts the answer.
    decoder_start: int | None = None
    recompute_after: int = 0  # All of it is computed again when it grows past this length.
    by_length: bool = False  # Its keys depend on how long the prompt is.

    @property
    def shareable(self) -> bool:
        """Whether a block depends on nothing but the tokens up to its end."""
        return not (self.recurrent or self.by_length or self.recompute_after) and self.decoder_start is None

    @property
    def reversible(self) -> bool:
        """Whether tokens that were only guessed can be taken back."""
        return not (self.recurrent or self.recompute_after)

    def blocks(self, prompt: int, tokens: int, block_size: int) -> int:
        """For so many tokens, the prompt's included."""
        if self.recurrent:
            return 1
        parts = [tokens] if self.decoder_start is None else [prompt, tokens - prompt]
        return sum(-(-part // block_size) for part in parts)

    def most_blocks(self, tokens: int, block_size: int) -> int:
        """However they divide into prompt and answer."""
        return self.blocks(0, tokens, block_size) + (self.decoder_start is not None)


@dataclass(frozen=True, kw_only=True)
class Spec:
    family: str
    vocab_size: int
    stored_vocab_size: int | None = None  # The base's, if an adapter changed it.
    context: int
    firm_context: str = ""  # Why no sequence can be longer, if none can.
    max_shards: int
    shard_limit: str = "attention heads to share out"
    state: State = field(default_factory=State)
    eos_token_ids: tuple[int, ...] = ()  # Beside those that the checkpoint names.
    tokenizer: str | None = None  # A Hub id, for a format that comes without one.
    harmless: dict[str, str] = field(default_factory=dict)  # Patterns of unused tensors, and what they are.

    def plan_rank(self, inventory: Inventory, rank: int = 0, ranks: int = 1) -> Any:
        """For all adapters together."""
        weights, scheme = inventory.weights, inventory.scheme
        return combine([self.plan(Planner(weights, rank, ranks, adapter, scheme)) for adapter in inventory.adapters])

    def plan(self, planner: Planner) -> Any:
        """A rank's weights under one adapter, or none."""
        raise NotImplementedError

    def cache_bytes(self, rank: int, ranks: int, itemsize: int) -> int:
        """For each token, or for each sequence if the state is recurrent."""
        raise NotImplementedError

"""What the engine knows of any model before it is loaded. Nothing that a spec imports brings in torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property

from trireme.checkpoint.config import Config
from trireme.kvcache.layout import CacheLayout
from trireme.kvcache.specs import CacheSpec
from trireme.models.vision.spec import VisionSpec
from trireme.scheduler.sequence import SequenceRules


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ABC):
    family: str
    vocab_size: int
    stored_vocab_size: int | None = None  # The base's, if an adapter changed it.
    context: int  # The longest sequence that it was made for.
    firm_context: str = ""  # Why no sequence can be longer, if none can.
    eos_token_ids: tuple[int, ...] = ()  # Beside those that the checkpoint names.
    tokenizer: str | None = None  # A Hub id, for a format that comes without one.
    harmless: dict[str, str] = field(default_factory=dict)  # Patterns of tensors to leave unused, and what they are.
    # For tensors that go by several names, as published and in transformers' memory: patterns, and their replacements.
    renames: dict[str, str] = field(default_factory=dict)
    towers: tuple[str, ...] = ()  # A multimodal model's modules for images and sound.
    vision: VisionSpec | None = field(default=None, compare=False)  # If images are served. It names the towers to load.
    vision_error: str = ""  # If they would be, but for a fault in the config.
    # For a legacy config that transformers would misread or refuse: the same settings in its words.
    transformers_config: Config | None = None

    @property
    @abstractmethod
    def cache_specs(self) -> list[CacheSpec]:
        """One for each layer that has a cache."""

    @property
    @abstractmethod
    def max_shards(self) -> int: ...

    @property
    @abstractmethod
    def shard_limit(self) -> str:
        """Completes "This model has only `max_shards` ..."."""

    @property
    def sequence_rules(self) -> SequenceRules:
        return SequenceRules()

    @property
    def image_width(self) -> int:
        """Features that the tower gives for each token of an image."""
        return 0

    @cached_property
    def cache_layout(self) -> CacheLayout:
        return CacheLayout(self.cache_specs)

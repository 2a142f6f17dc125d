"""What Trireme must know of a family's vision, beside what transformers' processor and tower do. No torch here."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from trireme.text.images.layout import ImageLayout

Processed = Mapping[str, Any]  # What transformers' image processor makes of one image, as NumPy arrays.


@dataclass(frozen=True)
class MultiAxisRope:
    """Qwen-VL's M-RoPE. An image's token has a time, a line and a column, and each pair turns by one of them."""

    sections: tuple[int, ...]  # How many pairs each of the three axes has.
    interleaved: bool  # The axes take the pairs in turn, and not one section after another.

    def axis_of(self, pair: int) -> int:
        if self.interleaved:
            return pair % 3 if pair < 3 * self.sections[pair % 3] else 0
        return (pair >= self.sections[0]) + (pair >= self.sections[0] + self.sections[1])


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    modules: tuple[str, ...]  # The tower and its projection, by their names in transformers' model.
    image_token: int  # The tower's rows take the place of its embedding.
    placeholder: int | None = None  # What the chat template writes for an image, if that is not `image_token`.
    frame: tuple[int, int] | None = None  # Tokens that the template writes before and after the placeholder.

    processor_settings: Mapping[str, object] = field(default_factory=dict)  # For each call of the image processor.
    layout: Callable[[Processed], ImageLayout]  # What the placeholder becomes.
    # The arguments of `get_image_features`, for one call or for one for each tile. None of them may hold padding.
    tower_inputs: Callable[[Processed], Iterable[Processed]]

    # In which layers an image's tokens attend to each other both ways, and the most tokens that do so together.
    bidirectional: Literal["none", "sliding", "all"] = "none"
    longest_run: int = 0
    rope: MultiAxisRope | None = None
    deepstack_layers: int = 0  # The tower gives further features, which are added after each of the first layers.
    stand_in: int | None = None  # The token whose per-layer embeddings an image's tokens get.

    def is_bidirectional(self, window: int) -> bool:
        """For a layer with this sliding window, which is 0 for full attention."""
        return self.bidirectional == "all" or (self.bidirectional == "sliding" and window > 0)

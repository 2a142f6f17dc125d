"""What a sequence's images mean for its chunks: where one may end, and which of its rows and positions are theirs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.config.images import PromptImage, Run
from trireme.scheduler.chunk import ChunkImages

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class SequenceImages:
    images: tuple[PromptImage, ...]
    features: Mapping[bytes, Tensor]  # The engine's encoder cache, by digest. Images come and go between steps.
    is_bidirectional: bool = False  # A run's tokens attend to each other, so no chunk may end inside it.
    has_axes: bool = False  # An image's tokens have a line and a column. See MultiAxisRope.

    def remaining(self, computed: int) -> list[PromptImage]:
        """Those that are not yet wholly in the KV cache."""
        return [image for image in self.images if image.stop > computed] if computed < self.images[-1].stop else []

    def waits(self, computed: int) -> bool:
        """Whether the next token is of an image that is not encoded yet."""
        return computed < self.images[-1].stop and not self.chunk_length(computed, 1)

    def chunk_length(self, computed: int, wanted: int) -> int:
        """As near to `wanted` as the images allow. It is more only if the chunk begins with a bidirectional run."""
        end = computed + wanted
        for image in self.remaining(computed):
            if image.start >= end:
                break
            if image.digest not in self.features:
                return max(image.start - computed, 0)
            for run in image.runs if self.is_bidirectional else ():
                if run.start < end < run.stop:
                    end = run.start if run.start > computed else run.stop
        return end - computed

    def of_chunk(self, start: int, end: int) -> ChunkImages | None:
        """None if no token from `start` to `end` is an image's."""
        runs = []
        features = []
        for image in self.remaining(start):
            for run, first_row in _with_first_rows(image):
                if (own := Run(max(run.start, start), min(run.stop, end))).start < own.stop:
                    offset = first_row - run.start
                    runs.append(own)
                    features.append(self.features[image.digest][own.start + offset : own.stop + offset])
        if not runs:
            return None
        return ChunkImages(runs, self._positions(start, end) if self.has_axes else [], features)

    def rope_shift(self, position: int) -> int:
        """What is added to a text token's position. An image takes only as many positions as its longer side has."""
        if not self.has_axes:
            return 0
        before = [image for image in self.images if image.stop <= position]
        return sum(max(image.columns, image.tokens // image.columns) - image.tokens for image in before)

    def _positions(self, start: int, end: int) -> list[int]:
        """Each token's time, line and column."""
        positions: list[int] = []
        place = start
        for image in self.remaining(start):
            if image.start >= end:
                break
            shift = self.rope_shift(image.start)
            for text_place in range(place, image.start):
                positions += [text_place + shift] * 3
            corner = image.start + shift
            for image_place in range(max(image.start, start), min(image.stop, end)):
                line, column = divmod(image_place - image.start, image.columns)
                positions += (corner, corner + line, corner + column)
            place = image.stop
        shift = self.rope_shift(place)
        for text_place in range(place, end):
            positions += [text_place + shift] * 3
        return positions


def _with_first_rows(image: PromptImage) -> Iterator[tuple[Run, int]]:
    """Each run, with the first of the tower's rows that it takes."""
    row = 0
    for run in image.runs:
        yield run, row
        row += run.stop - run.start

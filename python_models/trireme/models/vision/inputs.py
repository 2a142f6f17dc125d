"""The images among a step's tokens, as the tensors that the text model reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trireme.distributed.group import Group
from trireme.kernels.interface import Kernels
from trireme.kernels.transfer import upload
from trireme.scheduler.chunk import Chunk


@dataclass(slots=True)
class ImageInputs:
    rows: Tensor  # [image tokens] int64: their places among the step's tokens.
    features: Tensor  # [image tokens, features]. See Tower.encode.
    key_ends: Tensor  # For layers in which an image's tokens see each other. See Batch.
    positions: Tensor  # [3, tokens] int64, for a rope with several axes.


def image_inputs(chunks: Sequence[Chunk], width: int, kernels: Kernels, group: Group) -> ImageInputs:
    """All ranks call this together, as only rank 0 has the features. Each row of those is so wide."""
    rows: list[int] = []
    key_ends: list[int] = []
    positions: list[int] = []
    features: list[Tensor] = []
    for chunk in chunks:
        places = range(chunk.start, chunk.start + len(chunk.tokens))
        offset = len(key_ends) - chunk.start
        key_ends += [place + 1 for place in places]
        if chunk.images:
            features += chunk.images.features
            for start, stop in chunk.images.runs:
                rows += range(start + offset, stop + offset)
                key_ends[start + offset : stop + offset] = [stop] * (stop - start)
        if chunk.images and chunk.images.positions:
            positions += chunk.images.positions
        else:
            positions += [place + chunk.rope_shift for place in places for _ in range(3)]
    device = kernels.device
    own = torch.cat(features) if features else torch.empty(len(rows), width, dtype=kernels.activations)
    return ImageInputs(
        upload(rows, device),
        group.broadcast(own.to(device)),
        upload(key_ends, device, np.int32),
        upload(positions, device).view(-1, 3).T.contiguous(),
    )

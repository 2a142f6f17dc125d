"""Loads the vision tower. If that fails, the text model is still served."""

import logging
from typing import TYPE_CHECKING

import torch

from trireme.checkpoint.bundle import Bundle, Inventory
from trireme.checkpoint.tower import NO_TOWER
from trireme.config.errors import cause_of
from trireme.models.model import Model

if TYPE_CHECKING:
    from trireme.models.vision.tower import Tower

log = logging.getLogger(__name__)

TOWER_GPU_BYTES = 2 << 30  # Kept free for its activations.


def start_tower(bundle: Bundle, model: Model, inventory: Inventory) -> "tuple[Tower | None, str]":
    """The tower, or else what a request with images is told."""
    if not (model.spec.vision and inventory.tower):
        return None, NO_TOWER
    try:
        from trireme.models.vision.tower import Tower  # It imports transformers, which takes seconds.

        tower = Tower(model.spec.vision, bundle.base.folder, bundle.processor_folder, inventory.tower, model.kernels)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # It is transformers' code that reads the configs, and it may raise anything.
        cause = cause_of(error)[:400].rstrip(".")
        refusal = f"The model takes no images, as its vision tower or processor cannot be loaded: {cause}."
        log.warning("%s With --language-model-only it is not tried.", refusal)
        return None, refusal
    log.info("Images: through transformers' %s", " and ".join(model.spec.vision.modules))
    return tower, ""

"""Loads the vision tower, on rank 0. If that fails, the text model is still served."""

import logging
from typing import TYPE_CHECKING

import torch

from trireme.checkpoint.bundle import Inventory
from trireme.config.errors import LoadError
from trireme.models.model import Model
from trireme.preflight.vision import NO_TOWER, processor_folder
from trireme.runtime.messages import Launch

if TYPE_CHECKING:
    from trireme.models.vision.tower import Tower

log = logging.getLogger(__name__)

TOWER_GPU_BYTES = 2 << 30  # Kept free for its activations.


def start_tower(launch: Launch, model: Model, inventory: Inventory) -> "tuple[Tower | None, str]":
    """The tower, or else what a request with images is told."""
    if launch.limits.image_refusal or model.group.rank:
        return None, launch.limits.image_refusal
    if not (model.spec.vision and inventory.tower):
        return None, NO_TOWER
    bundle = launch.bundle
    try:
        from trireme.models.vision.tower import Tower  # It imports transformers, which takes seconds.

        tower = Tower(model.spec.vision, bundle.base.folder, processor_folder(bundle), inventory.tower, model.kernels)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # It is transformers' code that reads the configs, and it may raise anything.
        cause = str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
        cause = " ".join(cause.split())[:400].rstrip(".")
        refusal = f"The model takes no images, as its vision tower or processor cannot be loaded: {cause}."
        log.warning("%s With --language-model-only it is not tried.", refusal)
        return None, refusal
    log.info("Images: through transformers' %s", " and ".join(model.spec.vision.modules))
    return tower, ""

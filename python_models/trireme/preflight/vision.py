"""Decides from the configs whether a checkpoint takes images. If it does not, its text is still served."""

from importlib.util import find_spec
from pathlib import Path

from trireme.checkpoint.bundle import Bundle, Inventory
from trireme.checkpoint.files import has_image_processor
from trireme.config.images import TEXT_ONLY
from trireme.config.options import ModelOptions
from trireme.config.request import Limits
from trireme.models.spec import ModelSpec

NO_TOWER = "The checkpoint lacks the weights of its vision tower, so it takes no images. Serve one that has them."


def image_refusal(options: ModelOptions, spec: ModelSpec, bundle: Bundle) -> str:
    """What a request with images is told. Empty if they are served."""
    if not spec.towers:
        return TEXT_ONLY
    if options.language_model_only:
        return "The server was started with --language-model-only, so it takes no images. Start it without that flag."
    if spec.vision_error:
        return f"The model takes no images. {spec.vision_error}"
    if not spec.vision:
        return f"Trireme serves only the text of {spec.family} models. Leave the images out, or serve another family."
    if not has_image_processor(processor_folder(bundle)):
        return "The checkpoint has no preprocessor_config.json, so it takes no images. Copy that from its base model."
    if not find_spec("PIL"):
        return "The server takes no images without Pillow. Install Trireme's vision extra: pip install '.[vision]'"
    return ""


def inventory_of(bundle: Bundle, options: ModelOptions, spec: ModelSpec, limits: Limits) -> Inventory | None:
    """With the vision tower, if images are served."""
    served = spec.vision.modules if spec.vision and not limits.image_refusal else ()
    return bundle.inventory(options, spec.towers, spec.renames, served)


def processor_folder(bundle: Bundle) -> Path:
    """A fine-tune may have been trained with settings of its own."""
    return (
        bundle.adapter.folder if bundle.adapter and has_image_processor(bundle.adapter.folder) else bundle.base.folder
    )

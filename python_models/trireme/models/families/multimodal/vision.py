"""The vision of the families that take images. Each is a function from the wrapper's config to a VisionSpec.

The layouts are those of transformers' processor classes. Those classes are not used, because most cannot be made
without torchvision, which only their videos need.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.rope_config import rope_settings
from trireme.models.families.registry import EXCHANGEABLE_TOWERS, with_defaults
from trireme.models.vision.spec import MultiAxisRope, Processed, VisionSpec
from trireme.text.images.layout import ImageLayout

LLAVA_MODULES = ("vision_tower", "multi_modal_projector")
_GEMMA4_MOST_TOKENS = 1120  # The largest max_soft_tokens that its processor takes.


def idefics3(config: Config, text: Config) -> VisionSpec:
    """An image is cut into tiles, which are followed by the whole of it at the size of one."""
    tower = _tower_config(config)
    token = _image_token(config)
    patches = (tower.size("image_size") // tower.size("patch_size")) ** 2
    tile = [token] * (patches // config.size("scale_factor") ** 2)
    border = "<fake_token_around_image>"

    def layout(processed: Processed) -> ImageLayout:
        pieces: list[int | str] = []
        for row in range(processed["rows"][0][0]):
            for column in range(processed["cols"][0][0]):
                pieces += [border, f"<row_{row + 1}_col_{column + 1}>", *tile]
            pieces.append("\n")
        return ImageLayout([*pieces, "\n" if pieces else "", border, "<global-img>", *tile, border])

    def tiles(processed: Processed) -> Iterator[Processed]:
        for pixels in processed["pixel_values"][0]:
            yield {"pixel_values": pixels[None, None]}

    return VisionSpec(
        modules=("vision_model", "connector"),
        image_token=token,
        processor_settings={"return_row_col_info": True},
        layout=layout,
        tower_inputs=tiles,
    )


def llava(config: Config, text: Config) -> VisionSpec:
    """A token for each patch. CLIP has a class token too, and the default strategy drops the first token."""
    tower = _tower_config(config)
    tower_type = tower.get("model_type", str, "clip_vision_model")
    if tower_type == "pixtral":
        return _pixtral(config, merge=1)
    token = _image_token(config)
    patch = tower.size("patch_size")
    extra = (tower_type == "clip_vision_model") - (config.get("vision_feature_select_strategy", str) == "default")

    def layout(processed: Processed) -> ImageLayout:
        height, width = processed["pixel_values"].shape[-2:]
        return ImageLayout([token] * ((height // patch) * (width // patch) + extra))

    return VisionSpec(modules=LLAVA_MODULES, image_token=token, layout=layout, tower_inputs=_whole("pixel_values"))


def mistral3(config: Config, text: Config) -> VisionSpec:
    return _pixtral(config, merge=config.size("spatial_merge_size"))


def _pixtral(config: Config, merge: int) -> VisionSpec:
    """An image keeps its shape, and a token ends each of its lines."""
    token = _image_token(config)
    side = _tower_config(config).size("patch_size") * merge

    def layout(processed: Processed) -> ImageLayout:
        height, width = processed["image_sizes"][0]
        if max(height, width) <= side:  # transformers' model fails on a single token.
            raise ValueError(f"it needs more than {side} on one side")
        line: list[int | str] = [*[token] * (width // side), "[IMG_BREAK]"]
        lines = line * int(height // side)
        return ImageLayout([*lines[:-1], "[IMG_END]"])

    return VisionSpec(
        modules=LLAVA_MODULES,
        image_token=token,
        processor_settings={"patch_size": side},
        layout=layout,
        tower_inputs=_whole("pixel_values", "image_sizes"),
    )


def gemma3(config: Config, text: Config) -> VisionSpec:
    token = _image_token(config)
    begin = config.get("boi_token_id", int)
    count = config.size("mm_tokens_per_image")
    layout = ImageLayout(["\n\n", begin, *[token] * count, config.get("eoi_token_id", int), "\n\n"])
    return VisionSpec(
        modules=LLAVA_MODULES,
        image_token=token,
        placeholder=begin,
        processor_settings={"do_pan_and_scan": False},
        layout=lambda _: layout,
        tower_inputs=_whole("pixel_values"),
        bidirectional="all",
        longest_run=count,
    )


def gemma4(config: Config, text: Config) -> VisionSpec:
    token = _image_token(config)
    begin = config.get("boi_token_id", int)
    end = config.get("eoi_token_id", int)

    def unpadded(processed: Processed) -> Iterator[Processed]:
        is_patch = processed["image_position_ids"][0, :, 0] >= 0
        yield {name: processed[name][:, is_patch] for name in ("pixel_values", "image_position_ids")}

    spec = VisionSpec(
        modules=("vision_tower", "embed_vision"),
        image_token=token,
        layout=lambda processed: ImageLayout([begin, *[token] * int(processed["num_soft_tokens_per_image"][0]), end]),
        tower_inputs=unpadded,
        stand_in=text.get("pad_token_id", int),
    )
    if text.nullable("use_bidirectional_attention", str | bool) == "vision":
        return replace(spec, bidirectional="sliding", longest_run=_GEMMA4_MOST_TOKENS)
    return spec


def qwen2_vl(config: Config, text: Config) -> VisionSpec:
    return _qwen(config, _rope(text, default=(16, 24, 24), interleaved=False))


def qwen3_vl(config: Config, text: Config) -> VisionSpec:
    spec = _qwen(config, _rope(text, default=(24, 20, 20), interleaved=True))
    return replace(spec, deepstack_layers=len(_tower_config(config).get("deepstack_visual_indexes", list[int])))


def qwen3_5(config: Config, text: Config) -> VisionSpec:
    return _qwen(config, _rope(text, default=(11, 11, 10), interleaved=True))


def _qwen(config: Config, rope: MultiAxisRope) -> VisionSpec:
    """An image keeps its shape, which the text model learns from the tokens' positions."""
    token = _image_token(config)
    merge = _tower_config(config).size("spatial_merge_size")

    def layout(processed: Processed) -> ImageLayout:
        _, lines, columns = (int(patches) // merge for patches in processed["image_grid_thw"][0])
        return ImageLayout([token] * (lines * columns), columns)

    return VisionSpec(
        modules=("visual",),
        image_token=token,
        frame=(config.get("vision_start_token_id", int), config.get("vision_end_token_id", int)),
        layout=layout,
        tower_inputs=_whole("pixel_values", "image_grid_thw"),
        rope=rope,
    )


def _rope(text: Config, default: tuple[int, ...], interleaved: bool) -> MultiAxisRope:
    sections = rope_settings(text).get("mrope_section", tuple[int, ...], default)
    if len(sections) != 3:
        raise text.error(f"mrope_section needs 3 numbers, not {len(sections)}. Fix it.", "mrope_section")
    return MultiAxisRope(sections, interleaved)


def _image_token(config: Config) -> int:
    return int(config.get("image_token_id", int))


def _tower_config(config: Config) -> Config:
    tower = Config(config.get("vision_config", dict), config.path, config.defaults.get("vision_class", {}))
    tower_type = tower.get("model_type", str, "")
    return with_defaults(tower, tower_type) if tower_type in EXCHANGEABLE_TOWERS else tower


def _whole(*names: str) -> Callable[[Processed], list[Processed]]:
    """For a tower that takes an image in one call."""
    return lambda processed: [{name: processed[name] for name in names}]

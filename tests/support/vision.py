"""Tiny vision checkpoints with their processors, pictures for them, and transformers as the oracle."""

import base64
import io
import json
import sys
from dataclasses import dataclass
from importlib import import_module
from unittest.mock import patch

import numpy as np
import transformers
from PIL import Image
from tokenizers import Tokenizer, processors

from tests.support import tiny

_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]
_SPECIAL = ["<image>", "<begin>", "<end>", "<video>", "<audio>", "[IMG_BREAK]", "[IMG_END]", "<|video|>", *_TILES]
_SPECIAL += ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
IMAGE, BEGIN, END, VIDEO, AUDIO = range(tiny.VOCABULARY, tiny.VOCABULARY + 5)
VOCABULARY = tiny.VOCABULARY + len(_SPECIAL)
# It writes no BOS, which the tokenizer adds.
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}assistant:"
)

_VIT = {"hidden_size": 24, "intermediate_size": 35, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_QWEN_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": BEGIN}
_QWEN_IDS |= {"vision_end_token_id": END}
_QWEN_VIT = {"depth": 3, "hidden_size": 24, "intermediate_size": 35, "num_heads": 2, "patch_size": 4}
_QWEN_VIT |= {"out_hidden_size": 72}
_QWEN3_VIT = _QWEN_VIT | {"num_position_embeddings": 25}
_QWEN_PIXELS = ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}})
_TILING = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}


def _axes(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections), **more}}


@dataclass(frozen=True)
class Family:
    config: dict
    text: dict  # Settings beside those of its family in tiny.py.
    image_processor: tuple  # The start of its class's name, and its settings.
    processor: tuple
    placeholder: str = "<image>"


def _qwen(tower, text, processor="Qwen3VL"):
    return Family(_QWEN_IDS | {"vision_config": tower}, text, _QWEN_PIXELS, (processor, {}), "<begin><image><end>")


_IDEFICS = {"image_token_id": IMAGE, "scale_factor": 2, "pad_token_id": 1, "vision_config": _VIT | {"image_size": 24}}
_GEMMA4_VIT = _VIT | {"num_key_value_heads": 2, "head_dim": 12, "position_embedding_size": 64, "standardize": True}
_GEMMA4 = {"image_token_id": IMAGE, "boi_token_id": BEGIN, "eoi_token_id": END, "video_token_id": VIDEO}
_GEMMA4 |= {"audio_token_id": AUDIO, "vision_config": _GEMMA4_VIT | {"use_clipped_linears": True}}
_DEEPSTACK = _QWEN3_VIT | {"deepstack_visual_indexes": [0, 1]}
_QWEN3_TEXT = {"head_dim": 20, "num_hidden_layers": 3} | _axes(4, 3, 3)
_QWEN3_5_TEXT = _axes(2, 2, 2, partial_rotary_factor=0.5)
FAMILIES = {
    "idefics3": Family(_IDEFICS, {}, ("Idefics3", _TILING), ("Idefics3", {"image_seq_len": 9})),
    "smolvlm": Family(_IDEFICS, {}, ("SmolVLM", _TILING), ("SmolVLM", {"image_seq_len": 9})),
    "llava": Family(
        {"image_token_id": IMAGE, "vision_config": _VIT | {"image_size": 24, "model_type": "clip_vision_model"}},
        {},
        ("CLIP", {"size": {"shortest_edge": 24}, "crop_size": 24}),
        ("Llava", {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}),
    ),
    "gemma3": Family(
        {"image_token_id": IMAGE, "boi_token_index": BEGIN, "eoi_token_index": END, "mm_tokens_per_image": 36}
        | {"vision_config": _VIT | {"image_size": 48, "vision_use_head": False}},
        {},
        ("Gemma3", {"size": {"height": 48, "width": 48}}),
        ("Gemma3", {"image_seq_length": 36}),
        "<begin>",
    ),
    "gemma4": Family(
        _GEMMA4,
        {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": VOCABULARY},
        ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}),
        ("Gemma4", {}),
    ),
    "mistral3": Family(
        {"image_token_id": IMAGE, "vision_config": _VIT | {"image_size": 64, "head_dim": 12, "model_type": "pixtral"}},
        {"head_dim": 12},
        ("Pixtral", {"size": {"longest_edge": 64}, "patch_size": 4}),
        ("Pixtral", {"patch_size": 4, "spatial_merge_size": 2, "image_token": "<image>"}),
    ),
    "qwen2_vl": _qwen(_QWEN_VIT | {"embed_dim": 24, "hidden_size": 72}, _axes(2, 2, 2), "Qwen2VL"),
    "qwen2_5_vl": _qwen(_QWEN_VIT | {"window_size": 16, "fullatt_block_indexes": [1]}, _axes(1, 3, 2), "Qwen2_5_VL"),
    "qwen3_vl": _qwen(_DEEPSTACK, _QWEN3_TEXT),
    "qwen3_vl_moe": _qwen(
        _DEEPSTACK, _QWEN3_TEXT | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 37}
    ),
    "qwen3_5": _qwen(_QWEN3_VIT, _QWEN3_5_TEXT),
    "qwen3_5_moe": _qwen(_QWEN3_VIT, _QWEN3_5_TEXT),
}


@dataclass
class VisionCheckpoint(tiny.Checkpoint):
    processor: transformers.ProcessorMixin

    def inputs(self, prompt, images):
        """`prompt` is a chat with parts {"type": "image"}, or text with the family's placeholders."""
        if not isinstance(prompt, str):
            prompt = self.processor.tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
        pictures = [Image.open(io.BytesIO(image)) if isinstance(image, bytes) else image for image in images]
        return self.processor(text=[prompt], images=[pictures], return_tensors="pt")

    def greedy(self, prompt, images, count):
        """transformers' tokens and their log-probabilities. It goes on after an EOS."""
        return greedy(self.model, self.inputs(prompt, images), count, eos_token_id=None)


def greedy(model, inputs, count, **settings):
    others = {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}
    return tiny.greedy(model, inputs["input_ids"][0].tolist(), count, **others, **settings)


def checkpoint(folder, model_type, own=None, **settings):
    """`settings` are the text model's, and `own` the wrapper's."""
    family = FAMILIES[model_type]
    default = transformers.AutoConfig.for_model(model_type)
    text_type = default.text_config.model_type
    text = {"model_type": text_type, **tiny.settings_of(text_type), "vocab_size": VOCABULARY}
    text |= {"max_position_embeddings": 1024} | family.text | settings
    config = type(default)(**json.loads(json.dumps(family.config | {"text_config": text} | (own or {}))))
    model = tiny.save(folder, config, transformers.AutoModelForMultimodalLM).model
    if model_type == "gemma4":  # Its limits start infinite.
        for name, limit in model.named_buffers():
            if name.endswith(("put_min", "put_max")):
                limit.fill_(2.0 if name.endswith("max") else -1.5)
        model.save_pretrained(folder)

    tokenizer = _tokenizer(family.placeholder)
    tokenizer.save_pretrained(folder)
    name, sizes = family.image_processor
    image_processor = getattr(transformers, f"{name}ImageProcessorPil")(**sizes)
    image_processor.save_pretrained(folder)
    return VisionCheckpoint(folder, model, _processor(*family.processor, image_processor, tokenizer))


def _tokenizer(placeholder):
    backend = Tokenizer.from_str(tiny.byte_level_tokenizer().backend_tokenizer.to_str())
    backend.add_special_tokens(_SPECIAL)
    backend.post_processor = processors.TemplateProcessing(single="<x> $A", special_tokens=[("<x>", 1)])
    names = {"image_token": "<image>", "boi_token": "<begin>", "eoi_token": "<end>", "video_token": "<video>"}
    names |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<audio>")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<x>",
        eos_token="<eos>",
        pad_token="<x>",
        extra_special_tokens=names,
        chat_template=_TEMPLATE.replace("PLACEHOLDER", placeholder),
    )


def _processor(name, settings, image_processor, tokenizer):
    """transformers' own, less its parts for video and sound, which would need torchvision and num2words."""
    if name == "Pixtral":
        package = "transformers.models.pixtral"
        pillow_s = import_module(f"{package}.image_processing_pil_pixtral")
        with patch.dict(sys.modules, {f"{package}.image_processing_pixtral": pillow_s}):
            real = import_module(f"{package}.processing_pixtral").PixtralProcessor
    else:
        real = getattr(transformers, f"{name}Processor")
    parts = dict.fromkeys(real.get_attributes()) | {"image_processor": image_processor, "tokenizer": tokenizer}
    with (
        patch.object(real, "check_argument_for_proper_class"),
        patch("transformers.models.smolvlm.processing_smolvlm.num2words", True),
    ):
        return real(**parts, **settings)


def picture(width=50, height=40, seed=0):
    """Smooth, so that it survives scaling and JPEG."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def png(width=50, height=40, seed=0):
    return encoded(picture(width, height, seed))


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def user(*parts):
    """A message of texts, and of images where a part is None."""
    content = [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]
    return {"role": "user", "content": content}


def fields(chat, images):
    """A request's, for the ensemble or for LocalEngine."""
    return {"messages": json.dumps(chat), "images": list(images)}

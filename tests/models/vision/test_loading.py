"""Towers as they are published and fine-tuned, and checkpoints that serve only their text."""

import copy
import json
import shutil

import pytest
import torch
import transformers

from tests.support import adapters, tiny, vision, wrappers
from tests.support.engine import assert_agree
from tests.support.vision import fields, png, user
from trireme.config.errors import RequestError
from trireme.config.options import ModelOptions
from trireme.preflight.check import check
from trireme.preflight.setup import prepare

FIELDS = {"max_tokens": 6, "ignore_eos": True}
CASE = [user(None, "What is it?")], [png()]
PROMPT = fields(*CASE)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return vision.checkpoint(tmp_path_factory.mktemp("llava"), "llava")


@pytest.fixture
def own(llava, tmp_path):
    """A copy to change."""
    return tiny.Checkpoint(shutil.copytree(llava.folder, tmp_path / "copy"), llava.model)


def report(folder, **flags):
    return check(prepare(ModelOptions.parse({"model_id": folder, **flags})))


def expected_of(llava, model):
    return [vision.greedy(model, llava.inputs(*CASE), 6, eos_token_id=None)]


@pytest.mark.parametrize("layout", wrappers.LAYOUTS)
def test_transformers_4_s_names_and_transformers_5_s_processor_file(llava, own, layout):
    def with_level(tensors):
        flat = {name.replace(".vision_model.", "."): tensor for name, tensor in tensors.items()}
        return {name.replace("vision_tower.", "vision_tower.vision_model."): tensor for name, tensor in flat.items()}

    wrappers.rewritten(wrappers.in_layout(own, layout), with_level)
    old = own.folder / "preprocessor_config.json"
    (own.folder / "processor_config.json").write_text(json.dumps({"image_processor": json.loads(old.read_text())}))
    old.unlink()
    assert_agree(llava.engine(own.folder).generate([PROMPT], **FIELDS), expected_of(llava, llava.model))


@pytest.mark.parametrize(
    ("tower", "strategy", "layer", "extra", "patch"),
    [("siglip_vision_model", "full", -1, 0, 16), ("clip_vision_model", "full", [-2, -1], 1, 4)],
)
def test_llava_s_other_towers_and_choices_of_features(tmp_path, tower, strategy, layer, extra, patch):
    sizes = vision.FAMILIES["llava"].config["vision_config"] | {
        "model_type": tower,
        "patch_size": patch,
        "image_size": 48,
    }
    settings = {"vision_config": sizes, "vision_feature_select_strategy": strategy, "vision_feature_layer": layer}
    checkpoint = vision.checkpoint(tmp_path, "llava", settings)
    saved = json.loads((tmp_path / "config.json").read_text())["vision_config"]
    if saved["patch_size"] == transformers.AutoConfig.for_model(tower).patch_size:
        checkpoint.edit(vision_config={key: value for key, value in saved.items() if key != "patch_size"})
    checkpoint.processor.patch_size = patch
    checkpoint.processor.vision_feature_select_strategy = strategy
    checkpoint.processor.num_additional_image_tokens = extra
    checkpoint.edit("preprocessor_config.json", size={"shortest_edge": 48}, crop_size={"height": 48, "width": 48})
    checkpoint.processor.image_processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    assert_agree(checkpoint.engine().generate([PROMPT], **FIELDS), [checkpoint.greedy(*CASE, 6)])


@pytest.mark.parametrize("flags", [{"dtype": "bfloat16"}, {"quantize": "int8"}], ids=str)
def test_in_16_and_8_bits_it_is_near_float32(llava, flags):
    [(tokens, logprobs)] = expected_of(llava, llava.model)
    [output] = llava.engine(**flags).generate([PROMPT], max_tokens=1)
    assert (output.token_ids, output.logprobs) == (tokens[:1], pytest.approx(logprobs[:1], abs=0.15))


def test_a_tower_that_is_stored_in_fp8(llava, own):
    model = copy.deepcopy(llava.model)

    def quantized(tensors):
        for name in [name for name in tensors if "vision_tower" in name and name.endswith("fc2.weight")]:
            tensors[name] = (tensors[name] * 4).to(torch.float8_e4m3fn)
            tensors[name + "_scale_inv"] = torch.full((1, 1), 0.25)
        return tensors

    for name, weight in model.named_parameters():
        if "vision_tower" in name and name.endswith("fc2.weight"):
            weight.data = (weight.data * 4).to(torch.float8_e4m3fn).float() / 4
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    wrappers.rewritten(own, quantized).edit(quantization_config=settings)
    engine = llava.engine(own.folder, kernels="reference")
    assert_agree(engine.generate([PROMPT], **FIELDS), expected_of(llava, model))


def test_an_adapter_that_changes_the_tower_is_applied_alone_and_takes_no_images_beside_others(llava, tmp_path):
    everywhere = adapters.adapt(llava, tmp_path / "all", modules_to_save=["multi_modal_projector"])
    assert_agree(llava.engine(everywhere.folder).generate([PROMPT], **FIELDS), expected_of(llava, everywhere.model))

    # Training on text leaves the tower's lora_B at zero.
    on_text = adapters.adapt(llava, tmp_path / "text", target_modules=["q_proj"])
    for name, weight in on_text.model.named_parameters():
        if "vision_tower" in name and "lora_B" in name:
            weight.data.zero_()
    on_text.model.save_pretrained(on_text.folder)
    engine = llava.engine(lora_adapters={"all": everywhere.folder, "text": on_text.folder})
    each = [{"adapter_id": name} for name in ("", "text", "all")]
    base, text, refused = engine.generate([PROMPT] * 3, each, **FIELDS)
    assert_agree([base, text], expected_of(llava, llava.model) + expected_of(llava, on_text.model))
    assert "changes the vision tower" in refused.error


def without(part):
    return lambda own: wrappers.rewritten(own, lambda tensors: {n: t for n, t in tensors.items() if not part(n)})


@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        (lambda own: None, {"language_model_only": True}, "--language-model-only"),
        (lambda own: (own.folder / "preprocessor_config.json").unlink(), {}, "no preprocessor_config.json"),
        (lambda own: (own.folder / "preprocessor_config.json").write_text("{"), {}, "cannot be loaded: .*JSON"),
        (lambda own: own.edit(vision_config={"patch_size": 0}), {}, "patch_size cannot be 0"),
        (lambda own: own.edit(model_type="vipllava"), {}, "only the text of vipllava models"),
        (without(lambda name: "language_model" not in name and "lm_head" not in name), {}, "lacks the weights"),
        (without(lambda name: "linear_2.bias" in name), {}, "cannot be loaded: .*linear_2.bias"),
    ],
    ids=range(7),
)
def test_without_a_tower_text_is_served_and_images_are_refused_with_the_cause(llava, own, change, flags, words):
    change(own)
    engine = llava.engine(own.folder, **flags)
    assert engine.rank.tower is None
    assert_agree(engine.generate([[5, 6, 7]], **FIELDS), [tiny.greedy(llava.model, [5, 6, 7], 6, eos_token_id=None)])
    with pytest.raises(RequestError, match=words):
        engine.generate([PROMPT], **FIELDS)


def test_without_pillow_the_refusal_names_the_extra(llava, monkeypatch):
    monkeypatch.setattr("trireme.preflight.vision.find_spec", lambda name: None)
    assert "vision extra" in report(llava.folder).notes[-1]


def test_check_counts_the_tower(llava, monkeypatch):
    seeing, blind = report(llava.folder), report(llava.folder, language_model_only=True)
    modules = llava.model.model.vision_tower, llava.model.model.multi_modal_projector
    assert seeing.memory.tower == sum(weight.nbytes for module in modules for weight in module.parameters())
    assert (seeing.memory.weights - seeing.memory.tower, blind.memory.tower) == (blind.memory.weights, 0)
    assert seeing.notes[-1] == "it takes images"

    cache = 2 * report(llava.folder, max_total_tokens=256).memory.cache_for_one_request
    monkeypatch.setattr("trireme.host.available_memory", lambda: blind.memory.weights + cache)
    assert "add --language-model-only" in report(llava.folder).memory.fix

"""FP8, MXFP4 and NVFP4: each against its own library's dequantization, and what is refused about them."""

import shutil

import pytest
import torch

from tests.support import tiny
from tests.support.quantized import NVFP4, compressed, float8, float8_stacks, modelopt_nvfp4, mxfp4, projections
from tests.support.wrappers import rewritten
from trireme.checkpoint.bundle import Bundle
from trireme.checkpoint.quantized.unpack import unpack
from trireme.checkpoint.reader import Reader
from trireme.checkpoint.source import Source
from trireme.config.errors import LoadError
from trireme.config.options import ModelOptions
from trireme.kernels.packed import Packed
from trireme.preflight.check import check
from trireme.preflight.setup import prepare

ONE = torch.tensor(1.0)
ROW, WHOLE = [1, None], [None, None]
FP8 = {"layout": "float-quantized", "type": "float", "num_bits": 8}
FP4 = {"type": "float", "num_bits": 4}
STATIC = {"type": "float", "num_bits": 8, "strategy": "tensor"}
FORMS = {
    "partial blocks": (float8, {"block": [128, 128]}),
    "ue8m0": (float8, {"block": [48, 64], "scale_fmt": "ue8m0"}),
    "mxfp8": (
        float8,
        {"block": [1, 32], "scale_fmt": "ue8m0", "quant_method": "mxfp8"}
        | {"stored": lambda scales: {"weight_scale_inv": scales.view(torch.uint8)}},
    ),
    "static, as Mistral's": (
        float8,
        {"block": WHOLE, "stored": lambda scales: {"weight_scale_inv": scales[0, 0], "activation_scale": ONE}},
    ),
    "fbgemm": (float8, {"block": ROW, "quant_method": "fbgemm_fp8", "stored": lambda scales: {"weight_scale": scales}}),
    "modelopt": (
        float8,
        {"block": WHOLE, "quant_method": "modelopt", "quant_algo": "FP8"}
        | {"stored": lambda scales: {"weight_scale": scales[0, 0], "input_scale": ONE, "k_scale": ONE}},
    ),
    "compressed, static": (compressed, FP8 | {"strategy": "tensor", "activations": STATIC, "kv_cache": STATIC}),
    "compressed, by channel": (compressed, FP8 | {"strategy": "channel"}),
    "compressed, partial blocks": (compressed, FP8 | {"strategy": "block", "block_structure": [48, 64]}),
    "compressed, mxfp4": (
        compressed,
        FP4 | {"layout": "mxfp4-pack-quantized", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8},
    ),
    "compressed, nvfp4": (compressed, NVFP4),
    "modelopt, nvfp4": (modelopt_nvfp4, {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}),
    "modelopt, nvfp4, known by its tensors": (modelopt_nvfp4, {"drop": ["quantization_config"]}),
    "compressed, int8 with activations": (compressed, {"layout": "int-quantized", "activations": {"num_bits": 8}}),
}


def report(folder, **flags):
    return check(prepare(ModelOptions.parse({"model_id": folder, **flags})))


def llama(folder):
    return tiny.llama(folder, hidden_size=96, intermediate_size=160, num_hidden_layers=1)


@pytest.mark.parametrize("form", FORMS)
def test_weights_are_their_library_s_and_take_the_memory_that_is_planned(tmp_path, form):
    write, settings = FORMS[form]
    checkpoint = write(llama(tmp_path), **settings)
    report(tmp_path)
    weights = Bundle(Source(tmp_path)).inventory(ModelOptions()).weights
    for name, _, expected in projections(checkpoint.model):
        outputs, inputs = expected.shape
        stored = weights.find(f"{name.removeprefix('model.')}.weight", (outputs, inputs), quantized=(outputs, inputs))
        packed = Packed.stack([Packed.of(unpack(stored, range(outputs), Reader().view))])
        torch.testing.assert_close(packed.rows(slice(None)), expected, rtol=1e-6, atol=0)
        held = sum(tensor.nbytes for tensor in (packed.codes, packed.scales, packed.super_scales) if tensor is not None)
        assert held == outputs * stored.scheme.row_bytes(inputs) < expected.numel() * (stored.scheme.bits + 1) / 8
        share = Packed.of(unpack(stored, range(5, outputs, 2), Reader().view).columns(range(37, 90)))
        torch.testing.assert_close(share.rows(slice(None)), expected[5::2, 37:90], rtol=1e-6, atol=0)


@pytest.mark.parametrize(("symmetric", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_compressed_integers_count_their_scales_as_stored_and_zero_points_only_if_any(tmp_path, symmetric, dtype):
    checkpoint = compressed(llama(tmp_path), num_bits=4, group_size=32, symmetric=symmetric)
    changed("weight_scale", lambda scales: scales.to(dtype))(checkpoint)
    weights = Bundle(Source(tmp_path)).inventory(ModelOptions()).weights
    stored = weights.find("layers.0.mlp.up_proj.weight", (160, 96), quantized=(160, 96))
    packed = Packed.stack([Packed.of(unpack(stored, range(160), Reader().view))])
    held = sum(tensor.nbytes for tensor in (packed.codes, packed.scales, packed.zeros) if tensor is not None)
    assert held == 160 * stored.scheme.row_bytes(96)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    sizes = {"hidden_size": 96, "intermediate_size": 64, "num_local_experts": 3, "num_hidden_layers": 1}
    fp8 = float8(llama(tmp_path_factory.mktemp("fp8")), [64, 64])
    stacks = float8_stacks(tiny.model(tmp_path_factory.mktemp("stacks"), "mixtral", **sizes), [32, 32], True)
    gpt_oss = mxfp4(tiny.model(tmp_path_factory.mktemp("mxfp4"), "gpt_oss", **sizes, num_experts_per_tok=2))
    return {"fp8": fp8.folder, "stacks": stacks.folder, "mxfp4": gpt_oss.folder}


@pytest.mark.parametrize("name", ["fp8", "mxfp4"])
def test_the_flag_must_agree_with_the_checkpoint(folders, tmp_path, name):
    assert report(folders[name], quantize=name).memory.weights == report(folders[name]).memory.weights
    with pytest.raises(LoadError, match=rf"already quantized, as {name}\. Drop the flag"):
        report(folders[name], quantize="int8")
    with pytest.raises(LoadError, match=f"not {name.upper()}-quantized"):
        report(llama(tmp_path).folder, quantize=name)


def test_activation_scales_are_ignored_only_beside_quantized_weights(folders, tmp_path):
    def with_scale(checkpoint):
        return rewritten(checkpoint, lambda tensors: tensors | {"model.layers.0.self_attn.k_scale": ONE}).folder

    notes = report(with_scale(tiny.Checkpoint(shutil.copytree(folders["fp8"], tmp_path / "fp8"), None))).notes
    assert any("k_scale ignored: a scale for a quantized KV cache" in note for note in notes)
    with pytest.raises(LoadError, match=r"does not use \(model.layers.0.self_attn.k_scale\)"):
        report(with_scale(llama(tmp_path / "plain")))


def test_float32_routers_do_not_make_a_quantized_model_float32(tmp_path):
    def narrow(tensors):
        return tensors | {name: tensors[name].bfloat16() for name in ("model.embed_tokens.weight", "lm_head.weight")}

    checkpoint = float8(tiny.model(tmp_path, "mixtral", num_local_experts=2, num_hidden_layers=3), [32, 32])
    weights = Bundle(Source(rewritten(checkpoint, narrow).folder)).inventory(ModelOptions()).weights
    assert weights.dtype() == "bfloat16"


def changed(ending, change=None):
    """Changes the tensors with this ending, or drops them."""

    def rewrite(tensors):
        kept = {name: tensor for name, tensor in tensors.items() if not name.endswith(ending)}
        return kept | {name: change(tensor) for name, tensor in tensors.items() if change and name not in kept}

    return lambda checkpoint: rewritten(checkpoint, rewrite)


def configured(**settings):
    return lambda checkpoint: checkpoint.edit(quantization_config={"quant_method": "fp8"} | settings)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("fp8", changed("up_proj.weight_scale_inv"), r"up_proj.weight in .* is F8_E4M3, but .* neither .*Copy or"),
        ("fp8", changed("up_proj.weight_scale_inv", torch.Tensor.int), r"up_proj.weight_scale_inv in .* is I32, but"),
        ("fp8", changed("up_proj.weight", torch.Tensor.float), r"does not use \(.*up_proj.weight_scale_inv"),
        ("fp8", changed("up_proj.weight", torch.t), r"up_proj.weight in .* \[96, 160\], but .* \[160, 96\]"),
        ("fp8", configured(weight_block_size=[128, 128]), r"q_proj.weight_scale_inv in .* \[2, 2\], but .* \[1, 1\]"),
        ("fp8", configured(weight_block_size=[128]), r"weight_block_size cannot be \[128\]"),
        (
            "fp8",
            configured(quant_method="modelopt", quant_algo="W4A8_AWQ"),
            "ModelOpt's W4A8_AWQ weights cannot",
        ),
        ("stacks", changed("down_proj_scale_inv", lambda t: t[:2]), r"down_proj_scale_inv .* \[2, 2, 3\], but"),
        ("mxfp4", changed("down_proj_scales"), r"lacks model.layers.0.mlp.experts.down_proj_scales\. Copy"),
        (
            "mxfp4",
            changed("down_proj_blocks", lambda t: t[:, 1:]),
            r"down_proj_blocks .* calls for U8 \[3, 96, 2, 16\]",
        ),
        ("mxfp4", changed("down_proj_scales", torch.Tensor.half), r"down_proj_scales in .* is F16 .* calls for U8"),
    ],
)
def test_a_broken_layout_is_refused_by_name(folders, tmp_path, name, damage, message):
    checkpoint = damage(tiny.Checkpoint(shutil.copytree(folders[name], tmp_path / "copy"), None))
    with pytest.raises(LoadError, match=message):
        report(checkpoint.folder)

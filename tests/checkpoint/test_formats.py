"""The protocol of stored formats, and slices of quantized matrices. tests/models compares them with transformers."""

import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import quantized, tiny
from tests.support.engine import FIELDS, PROMPTS, LocalEngine, assert_agree, expected_of
from trireme.checkpoint.bundle import Bundle
from trireme.checkpoint.quantized import formats
from trireme.checkpoint.quantized.codes import Codes, as_slice
from trireme.checkpoint.quantized.rounding import quantize
from trireme.checkpoint.quantized.settings import FP4, INT4, INT8, NF4, Scheme
from trireme.checkpoint.quantized.unpack import unpack
from trireme.checkpoint.reader import Reader
from trireme.checkpoint.source import Source
from trireme.config.options import ModelOptions

WRITERS = {
    "gptq": (quantized.gptq, {"desc_act": True}),
    "awq": (quantized.awq, {}),
    "bitsandbytes-nf4": (quantized.bitsandbytes, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
    "bitsandbytes": (quantized.bitsandbytes, {"load_in_8bit": True}),
    "compressed-tensors": (quantized.compressed, {"num_bits": 4, "strategy": "group", "group_size": 64}),
    "fp8": (quantized.float8, {"block": [128, 128]}),
}
CHECK = """
import sys
from trireme.config.options import ModelOptions
from trireme.preflight.check import check
from trireme.preflight.setup import prepare

for folder in sys.argv[1:]:
    print(check(prepare(ModelOptions(folder))).notes)
assert "torch" not in sys.modules
"""


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return {
        name: write(quantized.smaller(quantized.llama(tmp_path_factory.mktemp(name))), **settings)
        for name, (write, settings) in WRITERS.items()
    }


def test_formats_are_recognised_and_planned_without_torch(checkpoints):
    folders = [checkpoint.folder for checkpoint in checkpoints.values()]
    notes = subprocess.check_output([sys.executable, "-c", CHECK, *folders], text=True).splitlines()
    for name, line in zip(checkpoints, notes, strict=True):
        assert f"stored as {name} (" in line


@pytest.mark.parametrize("name", WRITERS)
def test_a_stored_matrix_is_sliced_with_a_step(checkpoints, name):
    checkpoint = checkpoints[name]
    shape = tuple(checkpoint.model.model.layers[0].self_attn.q_proj.weight.shape)
    weights = Bundle(Source(checkpoint.folder)).inventory(ModelOptions()).weights
    stored = weights.find("layers.0.self_attn.q_proj.weight", shape, quantized=shape)
    whole = unpack(stored, range(shape[0]), Reader().view).dequantized()
    part = unpack(stored, range(3, shape[0] + 1, 5), Reader().view).columns(range(1, 100, 3))
    assert torch.equal(part.dequantized(), whole[3::5, 1:100:3])


@pytest.mark.parametrize("scheme", [INT8, INT4, NF4, FP4], ids=lambda scheme: scheme.name)
def test_quantizing_a_slice_with_a_step_gives_that_slice_of_the_whole(scheme):
    weight = torch.randn(20, 300, generator=torch.Generator().manual_seed(0))
    whole = quantize(weight, range(20), range(300), scheme).dequantized()
    part = quantize(weight, range(1, 21, 3), range(130, 290, 7), scheme)
    assert torch.equal(part.dequantized(), whole[1::3, 130:290:7])


@dataclass(frozen=True)
class ByteRows(formats.StoredFormat):
    """A made-up format: a byte for each weight, and a scale for each row."""

    method = "byte-rows"

    def recognise(self, headers):
        return self._matrices(headers, "bytes", "row_scales")

    def plan(self, matrix):
        outputs, inputs = matrix.shape
        matrix.expect("bytes", (outputs, inputs), dtype="U8")
        matrix.expect("row_scales", (outputs, 1))
        return Scheme(matrix.format, bits=8, group=inputs, group_bytes=4)

    def decode(self, matrix, tensors, rows):
        groups = torch.zeros(matrix.shape[1], dtype=torch.int64)
        return Codes(8, tensors["bytes"][as_slice(rows)], groups, tensors["row_scales"][as_slice(rows)])


def test_a_new_format_needs_only_its_class(tmp_path, monkeypatch):
    checkpoint = tiny.llama(tmp_path).edit(quantization_config={"quant_method": "byte-rows"})
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight, module = tensors.pop(name), name.removesuffix("weight")
        scales = weight.abs().amax(1, keepdim=True) / 127
        codes = (weight / scales).round()
        tensors |= {f"{module}bytes": (codes + 128).byte(), f"{module}row_scales": scales}
        checkpoint.model.get_parameter(name).data = codes * scales
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    monkeypatch.setattr(formats, "FORMATS", [*formats.FORMATS, ByteRows])
    assert_agree(LocalEngine(tmp_path).generate(PROMPTS, **FIELDS), expected_of(checkpoint.model))

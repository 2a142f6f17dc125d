"""Quantized checkpoints, each written by its format's own library. `.model` has the dequantized weights."""

import copy
import importlib
import json
import re
import sys
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from tests.support import tiny
from tests.support.wrappers import rewritten

NVFP4 = {"layout": "nvfp4-pack-quantized", "type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
NVFP4 |= {"scale_dtype": torch.float8_e4m3fn}


def llama(folder, **settings):
    """Two ranks cut its groups in the middle."""
    return tiny.llama(folder, **{"hidden_size": 192, "intermediate_size": 320, "tie_word_embeddings": False} | settings)


def smaller(checkpoint):
    """Wide matrices need smaller entries, or rounding is amplified past any tolerance."""
    for parameter in checkpoint.model.parameters():
        parameter.data *= 0.5 if parameter.dim() == 2 else 1
    checkpoint.model.save_pretrained(checkpoint.folder)
    return checkpoint


@contextmanager
def packer(name):
    """Imports a module without the packages above it, which no longer import with today's transformers."""
    parents, stubs = name.split(".")[:-1], {}
    for depth in range(1, len(parents) + 1):
        stub = stubs[".".join(parents[:depth])] = ModuleType("stub")
        stub.__path__ = [str(Path(sys.prefix, "packers", *parents[:depth]))]
    sys.modules.update(stubs)
    try:
        with patch("warnings.warn"):
            yield importlib.import_module(name)
    finally:
        for loaded in [each for each in sys.modules if each.split(".")[0] == parents[0]]:
            del sys.modules[loaded]


def projections(model, skip=("lm_head",)):
    """Each one's name, and its weight as [outputs, inputs]."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and not name.endswith(skip):
            yield name, module, module.weight.data.T if isinstance(module, Conv1D) else module.weight.data


def round_in_place(weight, bits, groups, symmetric=False):
    """Returns the scales and zeros, as [outputs, groups]."""
    count = int(groups.max()) + 1
    sizes = torch.stack([weight[:, groups == group].abs().amax(1) for group in range(count)], dim=1)
    scales, middle = (sizes / (2 ** (bits - 1) - 1)).half().float(), 2 ** (bits - 1)
    zeros = torch.full_like(scales, middle) + (0 if symmetric else torch.randint_like(scales, -2, 3))
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    weight.copy_((codes - zeros[:, groups]) * scales[:, groups])
    return scales, zeros


def save_packed(checkpoint, packed):
    def change(tensors):
        for name, own in packed.items():
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{key}": tensor.contiguous() for key, tensor in own.items()}
        return tensors

    return checkpoint.resave(change)


def gptq(checkpoint, bits=4, group_size=64, desc_act=False, sym=False, v2=False, skip=("lm_head",), file=None):
    packed = {}
    with packer("auto_gptq.nn_modules.qlinear.qlinear_cuda") as library:
        for name, module, weight in projections(checkpoint.model, skip):
            outputs, inputs = weight.shape
            groups = torch.arange(inputs) // (inputs if group_size < 0 else group_size)
            groups = groups[torch.randperm(inputs)] if desc_act else groups  # Even Q, K and V then differ.
            scales, zeros = round_in_place(weight, bits, groups, sym)
            layer = library.QuantLinear(bits, group_size, inputs, outputs, bias=True)
            layer.pack(module, scales, zeros + 0, groups.int())
            if v2:  # As GPTQModel converts them.
                layer.qzeros += 0x11111111 if bits == 4 else 0x01010101
            packed[name] = layer.state_dict() | {"scales": layer.scales.half()}
    settings = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": sym}
    save_packed(checkpoint, packed)
    if file:
        (checkpoint.folder / "quantize_config.json").write_text(json.dumps(settings))
        (checkpoint.folder / "model.safetensors").rename(checkpoint.folder / file)
        return checkpoint
    settings |= {"quant_method": "gptq", "checkpoint_format": "gptq_v2" if v2 else "gptq"}
    return checkpoint.edit(quantization_config=settings)


def awq(checkpoint, own_file=False, activation=None):
    packed = {}
    with packer("awq.modules.linear.gemm") as library:
        for name, module, weight in projections(checkpoint.model):
            scales, zeros = round_in_place(weight, 4, torch.arange(weight.shape[1]) // 64)
            layer = library.WQLinear_GEMM.from_linear(module, 4, 64, scales=scales.T, zeros=zeros.T)
            packed[name] = {key: tensor for key, tensor in layer.state_dict().items() if key != "bias"}
    save_packed(checkpoint, packed)
    if activation:  # AutoAWQ divides its outputs, which the oracle does in the next matrix.
        tensors = load_file(checkpoint.folder / "model.safetensors")
        for name, _, weight in projections(checkpoint.model):
            if name.endswith(("mlp.c_proj", "4h_to_h")):
                divisors = tensors[f"{name.rpartition('.')[0]}.{activation}.scales"] = torch.rand(weight.shape[1]) + 0.5
                weight /= divisors
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, checkpoint.folder / "model.safetensors")
    if own_file:
        settings = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}
        (checkpoint.folder / "quant_config.json").write_text(json.dumps(settings))
        return checkpoint
    return checkpoint.edit(quantization_config={"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"})


def bitsandbytes(checkpoint, save=True, **settings):
    from bitsandbytes import functional

    config = transformers.BitsAndBytesConfig(**settings)
    loaded = type(checkpoint.model).from_pretrained(checkpoint.folder, quantization_config=config, device_map="cpu")
    for name, _, weight in projections(checkpoint.model):
        stored = loaded.get_submodule(name).weight
        if config.load_in_8bit:
            weight.copy_(functional.int8_vectorwise_dequant(stored.data, stored.SCB))
        else:
            # As one long row: with AVX-512, bitsandbytes misplaces the scales of blocks that span two rows.
            state = copy.copy(stored.quant_state)
            state.shape = torch.Size([1, weight.numel()])
            weight.copy_(functional.dequantize_4bit(stored.data, state).view(weight.shape))
    if save:
        loaded.save_pretrained(checkpoint.folder)
    return checkpoint


def compressed(checkpoint, layout="pack-quantized", activations=None, kv_cache=None, **weights):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = copy.deepcopy(checkpoint.model)
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations, "format": layout}
    config = QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"], kv_cache_scheme=kv_cache)
    apply_quantization_config(model, config)
    for name, _, weight in projections(checkpoint.model):
        module = model.get_submodule(name)
        arguments = module.quantization_scheme.weights
        if arguments.block_structure:
            groups = in_whole_blocks(weight, arguments.block_structure)
            groups = groups.unflatten(0, (-1, arguments.block_structure[0])).unflatten(
                2, (-1, arguments.block_structure[1])
            )
            groups = groups.transpose(1, 2).flatten(2)
        else:
            groups = weight.reshape(*module.weight_scale.shape, -1)
        overall = None
        if arguments.strategy == "tensor_group":
            overall = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, overall)
        module.weight_scale.data, module.weight_zero_point.data = scales, zeros
        weight.copy_(fake_quantize(weight, scales, zeros, arguments, global_scale=overall))
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=None if kv_cache else layout)
    compressor.compress_model(model)
    model.save_pretrained(checkpoint.folder)
    compressor.update_config(str(checkpoint.folder))
    return checkpoint


def modelopt_nvfp4(checkpoint, **config):
    """compressed-tensors' NVFP4 under ModelOpt's names. Its overall scale is the reciprocal."""

    def change(tensors):
        for module in [name.removesuffix(".weight_packed") for name in tensors if name.endswith(".weight_packed")]:
            tensors[f"{module}.weight"] = tensors.pop(f"{module}.weight_packed")
            tensors[f"{module}.weight_scale_2"] = 1 / tensors.pop(f"{module}.weight_global_scale")[0]
            tensors[f"{module}.input_scale"] = torch.tensor(1.0)
        return tensors

    return rewritten(compressed(checkpoint, **NVFP4), change).edit(**config)


def in_whole_blocks(weight, block):
    return torch.nn.functional.pad(weight, (0, -weight.shape[-1] % block[1], 0, -weight.shape[-2] % block[0]))


def to_float8(weight, block, scale_fmt="float"):
    """The codes, the scales and the dequantized weights. transformers quantizes only whole blocks, but reads any."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize, _dequantize_fp8_weight

    config = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    codes, scales = quantizer.convert({"x.weight": in_whole_blocks(weight, block)}).values()
    codes = codes[..., : weight.shape[-2], : weight.shape[-1]]
    return codes, scales, _dequantize_fp8_weight(codes, scales, block, torch.float32)


def float8(checkpoint, block, scale_fmt="float", stored=lambda scales: {"weight_scale_inv": scales}, **settings):
    """A size of None in `block` is the matrix's own. `stored` gives what lies beside a weight."""
    packed = {}
    for name, _, weight in projections(checkpoint.model):
        own_block = [size or whole for size, whole in zip(block, weight.shape, strict=True)]
        codes, scales, dequantized = to_float8(weight, own_block, scale_fmt)
        weight.copy_(dequantized)
        packed[name] = {"weight": codes} | stored(scales)
    config = {"quant_method": "fp8", "weight_block_size": block if all(block) else None, "scale_fmt": scale_fmt}
    return save_packed(checkpoint, packed).edit(quantization_config=config | settings)


def float8_stacks(checkpoint, block, transposed):
    """Only the experts, which stay stacked. The model must have them as [experts, outputs, inputs]."""

    def change(tensors):
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            codes, scales, dequantized = to_float8(tensors[name], block)
            tensors[name].copy_(dequantized)
            tensors[name] = (codes.mT if transposed else codes).contiguous()
            tensors[f"{name}_scale_inv"] = (scales.mT if transposed else scales).contiguous()
        return tensors

    return checkpoint.resave(change).edit(quantization_config={"quant_method": "fp8", "weight_block_size": block})


def mxfp4(checkpoint):
    """gpt-oss with random codes and scales for its experts. `.model` is what transformers makes of them."""

    def change(tensors):
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            experts, inputs, outputs = tensors.pop(name).shape
            groups = (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(120, 124, groups, dtype=torch.uint8)
        return tensors

    rewritten(checkpoint, change).edit(quantization_config={"quant_method": "mxfp4"})
    checkpoint.model = type(checkpoint.model).from_pretrained(
        checkpoint.folder,
        quantization_config=transformers.Mxfp4Config(dequantize=True),
        dtype=torch.float32,
        experts_implementation="eager",
    )
    return checkpoint


def by_expert(checkpoint, write, with_routers=False, **settings):
    """Runs a writer on a mixture as quantizers see it: with Linear modules for each expert, over the same weights."""

    def linear(weight):
        module = torch.nn.Linear(*weight.shape[::-1], bias=False)
        module.weight.data = weight
        return module

    model = copy.deepcopy(checkpoint.model, {id(weight): weight for weight in checkpoint.model.parameters()})
    for mixture in [layer.mlp for layer in model.model.layers if hasattr(layer.mlp, "experts")]:
        gates, ups = mixture.experts.gate_up_proj.data.chunk(2, dim=1)
        mixture.experts = torch.nn.ModuleList(
            torch.nn.ModuleDict({"gate_proj": linear(gate), "up_proj": linear(up), "down_proj": linear(down)})
            for gate, up, down in zip(gates, ups, mixture.experts.down_proj.data, strict=True)
        )
        if with_routers:
            mixture.gate = linear(mixture.gate.weight.data)
    write(tiny.Checkpoint(checkpoint.folder, model), **settings)
    return checkpoint

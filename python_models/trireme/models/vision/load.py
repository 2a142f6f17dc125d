"""Builds transformers' model without weights, keeps its tower, and loads that as our own layers are loaded.

So a tower may be stored in any quantized format that the text model may, and takes an adapter in the same way.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from trireme.checkpoint.files import clean_view
from trireme.checkpoint.names import renamed
from trireme.checkpoint.reader import Reader
from trireme.checkpoint.tower import TOWER_RENAMES, StoredTower
from trireme.config.errors import LoadError
from trireme.kernels import operations as ops
from trireme.kernels.interface import Kernels
from trireme.kernels.operations import Activation
from trireme.loader.finder import PartFinder
from trireme.loader.matrices import MatrixMaker
from trireme.loader.plan import MatrixPlan
from trireme.models.vision.on_kernels import IMPLEMENTATION, TowerLinear, TowerNorm, TowerPatches, by_rows
from trireme.models.vision.spec import VisionSpec

_MLPS = (".mlp", ".feed_forward")
# In an MLP: the name of a linear layer, and that of the activation which follows it.
_FOLLOWED_BY = {"fc1": "activation_fn", "linear_fc1": "act_fn"}
_FUSABLE: dict[str, Activation] = {"GELUTanh": "gelu_tanh", "GELUActivation": "gelu"}  # By transformers' class.


@torch.no_grad()
def load_tower(spec: VisionSpec, folder: Path, stored: StoredTower, kernels: Kernels) -> Any:
    """The multimodal base model, with only the modules that its `get_image_features` needs."""
    model = _without_weights(spec, folder, kernels)
    find = PartFinder(stored.weights(), stored.adapter())
    reader = Reader()
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear:
            model.set_submodule(name, _linear(model, name, find, reader, kernels))
    values = {}
    for name, empty in model.state_dict().items():
        part = find.whole(renamed(name, TOWER_RENAMES), tuple(empty.shape))
        values[name] = reader.view(part).to(kernels.device, kernels.activations, copy=True)
    model.load_state_dict(values, assign=True)
    for name, module in list(model.named_modules()):
        if replacement := _on_kernels(module, kernels):
            model.set_submodule(name, replacement)
        elif name.endswith(_MLPS):
            module.forward = partial(by_rows, module.forward)
    # Older checkpoints keep a pooling head that their config turns off.
    find.weights.account_for_unused({r"vision_tower\.head\..*": "a pooling head"})
    if find.adapter and (unused := find.adapter.unused_in(spec.modules)):
        raise LoadError(f"its adapter has {unused[0].name}, which cannot be applied. Merge it with merge_and_unload()")
    return model


def _without_weights(spec: VisionSpec, folder: Path, kernels: Kernels) -> Any:
    with clean_view(folder, ["config.json"]) as view:
        config = transformers.AutoConfig.from_pretrained(view, trust_remote_code=False, local_files_only=True)
    auto: Any = transformers.AutoModel
    with torch.device("meta"):
        model = auto.from_config(config, attn_implementation={"vision_config": IMPLEMENTATION}).eval()
    for name, _ in list(model.named_children()):
        if name not in spec.modules:
            delattr(model, name)
    # Some buffers are not stored, such as a rope's frequencies. Initializing computes them, and skips what is empty.
    for module in model.modules():
        module._is_hf_initialized = False
        for name, buffer in list(module.named_buffers(recurse=False)):
            dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
            setattr(module, name, torch.empty_like(buffer, dtype=dtype, device=kernels.device))
    model.initialize_weights()
    return model


def _linear(model: nn.Module, name: str, find: PartFinder, reader: Reader, kernels: Kernels) -> TowerLinear:
    outputs, inputs = model.get_parameter(f"{name}.weight").shape
    stored_name = renamed(name, TOWER_RENAMES)
    has_bias = model.get_submodule(name).bias is not None
    bias = (find.tensor(f"{stored_name}.bias", outputs),) if has_bias else ()
    plan = MatrixPlan((find.projection(stored_name, outputs, inputs),), bias, _take_activation(model, name))
    return TowerLinear(kernels, MatrixMaker(reader.view, kernels).make(plan), outputs * inputs)


def _on_kernels(module: nn.Module, kernels: Kernels) -> nn.Module | None:
    """For a loaded norm or patch embedding. On a CPU, torch would have only one thread for it."""
    if type(module) is nn.LayerNorm and module.elementwise_affine and module.weight.dim() == 1:
        return TowerNorm(kernels.prepare(ops.Norm(module.weight, module.bias, module.eps, centered=True)))
    is_unpadded = getattr(module, "padding", None) in ("valid", (0, 0), (0, 0, 0))
    if isinstance(module, nn.Conv2d | nn.Conv3d) and is_unpadded and module.stride == module.kernel_size:
        product = kernels.prepare(ops.Linear(module.weight.flatten(1), module.bias))
        return TowerPatches(TowerLinear(kernels, product, module.weight.numel()), module.kernel_size)
    return None


def _take_activation(model: nn.Module, linear: str) -> Activation:
    """Removes the activation that follows this layer, if its kernel can apply that instead."""
    parent_name, _, own_name = linear.rpartition(".")
    parent = model.get_submodule(parent_name)
    attribute = _FOLLOWED_BY.get(own_name, "")
    activation = _FUSABLE.get(type(getattr(parent, attribute, None)).__name__, "none")
    if activation != "none":
        setattr(parent, attribute, nn.Identity())
    return activation

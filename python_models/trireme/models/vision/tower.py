"""Turns an image's file into the embeddings of its tokens, with transformers' processor and vision tower."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trireme.checkpoint.tower import StoredTower
from trireme.kernels.interface import Kernels
from trireme.models.vision.load import load_tower
from trireme.models.vision.on_kernels import CURRENT_PASS, CountingTorch, Spend, TowerAttention, TowerPass
from trireme.models.vision.processor import ImageProcessor
from trireme.models.vision.spec import Processed, VisionSpec
from trireme.text.images.files import decode

_FEW_VALUES = 1 << 20  # With so few pixels torch's share is small, and counting it would cost as much again.


class Tower:
    """It takes one image at a time, so an image's features do not depend on the load."""

    def __init__(
        self, spec: VisionSpec, folder: Path, processor_folder: Path, stored: StoredTower, kernels: Kernels
    ) -> None:
        self._spec = spec
        self._kernels = kernels
        self._processor = ImageProcessor(spec, processor_folder)
        self._model = load_tower(spec, folder, stored, kernels)
        self._attention = TowerAttention(kernels)

    def preprocess(self, data: bytes) -> Processed:
        """It calls no kernel, so it may run beside a step."""
        return self._processor.process(decode(data, "The image"))

    @torch.inference_mode()
    def encode(self, processed: Processed, spend: Spend) -> Tensor:
        """[tokens, features] on the host. A row has the token's embedding, and then what each deepstack layer adds."""
        CURRENT_PASS.set(TowerPass(spend, self._attention))
        rows = []
        for inputs in self._spec.tower_inputs(processed):
            tensors = {name: self._tensor(value) for name, value in inputs.items()}
            is_large = tensors["pixel_values"].numel() > _FEW_VALUES
            with CountingTorch() if is_large else nullcontext():
                output = self._model.get_image_features(**tensors, return_dict=True)
            features = [output.pooler_output, *(output.deepstack_features if self._spec.deepstack_layers else ())]
            rows.append(torch.cat([of_one_image for [of_one_image] in features], dim=1))
        return torch.cat(rows).to("cpu", self._kernels.activations)

    def _tensor(self, array: Any) -> Tensor:
        tensor = torch.as_tensor(array, device=self._kernels.device)
        return tensor.to(self._kernels.activations) if tensor.is_floating_point() else tensor

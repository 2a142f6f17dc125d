"""Runs a Transformer's modules on one rank: loads them, gives them their caches, and records their blocks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from trireme.checkpoint.bundle import Inventory
from trireme.distributed.group import Group
from trireme.kernels.interface import Batch, Kernels, Rotation, Stack
from trireme.kvcache.specs import PagedKV
from trireme.layers.biases import PositionBiases
from trireme.layers.cross_attention import CrossAttention
from trireme.layers.interfaces import CacheBinding
from trireme.layers.rotary import Rotary
from trireme.loader.load import load_weights
from trireme.models.cache import allocate_caches, allocate_index_cache
from trireme.models.inputs import Inputs
from trireme.models.transformer import Encoder, Transformer, TransformerSpec
from trireme.models.vision.inputs import ImageInputs


class NativeModel:
    def __init__(self, spec: TransformerSpec, modules: Transformer, kernels: Kernels, group: Group) -> None:
        self.spec = spec
        self.kernels = kernels
        self.group = group
        self.cache_layout = spec.cache_layout
        self.planner = modules.planner
        self._modules = modules

    def allocate_cache(self, blocks: Sequence[int], max_length: int) -> None:
        owners = self.spec.cache_owners
        allocated = allocate_caches(self.spec.cache_specs, blocks, self.kernels, self.group)
        cache_of_owner = dict(zip(dict.fromkeys(owners), allocated, strict=True))
        caches = [cache_of_owner[owner] for owner in owners]
        biases = PositionBiases(max_length)
        for block, cache in zip(self._modules.blocks, caches, strict=True):
            index_cache = allocate_index_cache(self.cache_layout, block.spec.mixer.cache_spec, blocks, self.kernels)
            block.mixer.bind(CacheBinding(self.kernels, cache, biases, index_cache))
        self._blocks = _RecordedBlocks(self, self._modules, max_length)
        if encoder := self._modules.encoder:
            self._encoder_stack = self._bind_encoder(encoder, caches, biases)
        self.record()

    def record(self) -> None:
        """Records the layers with the kernels that their handles now have."""
        self._blocks.record()
        if self._modules.encoder:
            self._encode = self.kernels.record(self._encoder_stack, self.spec.hidden_size, batches=1)

    def forward(self, inputs: Inputs, rows: Tensor | None) -> Tensor:
        if (encoder := self._modules.encoder) and (prompts := inputs.encoder):
            with self.kernels.using_adapters(prompts.adapters):
                self._encode(encoder.embedding(prompts.ids, prompts.positions), prompts.batches)
        hidden = self._blocks.run(*self._embed(inputs))
        return hidden if rows is None else hidden[rows]

    def decode(self, inputs: Inputs) -> Tensor:
        if inputs.encoder or not self._blocks.records_head:
            return self.logits(self.forward(inputs, None))
        if self._blocks.records_embedding:
            return self._whole_logits(self._blocks.run_to_head(inputs.ids, inputs))
        return self._whole_logits(self._blocks.run_to_head(*self._embed(inputs)))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._whole_logits(self._modules.head(hidden))

    def _embed(self, inputs: Inputs) -> tuple[Tensor, Inputs]:
        """The first hidden states, and the inputs with any per-layer embeddings."""
        ids = inputs.ids
        hidden = self._modules.embedding(ids, inputs.positions)
        if (images := inputs.images) and (vision := self.spec.vision):
            hidden[images.rows] = images.features[:, : self.spec.hidden_size]
            if vision.stand_in is not None:
                ids = ids.index_fill(0, images.rows, vision.stand_in)
        if per_layer := self._modules.per_layer_embedding:
            layer_inputs = per_layer(ids, inputs.positions, hidden)
            inputs = replace(inputs, batches=[replace(batch, layer_inputs=layer_inputs) for batch in inputs.batches])
        return hidden, inputs

    def _whole_logits(self, columns: Tensor) -> Tensor:
        """Takes what this rank's part of the head gave."""
        logits = self.group.join_columns(columns, self.spec.vocab_size)
        if self.kernels.activations is not torch.float32:
            logits = logits.float()
        cap = self.spec.head.softcap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _bind_encoder(self, encoder: Encoder, caches: list[Tensor], biases: PositionBiases) -> Stack:
        """The result runs the encoder on new prompts, and caches its output for every cross-attention layer."""
        mixers = [block.mixer for block in self._modules.blocks]
        cross_layers = [mixer for mixer in mixers if isinstance(mixer, CrossAttention)]
        # The encoder keeps nothing. Its attention borrows a cross-attention cache, which is filled only afterwards.
        scratch = caches[mixers.index(cross_layers[0])]
        for block in encoder.blocks:
            block.mixer.bind(CacheBinding(self.kernels, scratch, biases))

        def encode(hidden: Tensor, batches: Sequence[Batch]) -> Tensor:
            [batch] = batches
            for block in encoder.blocks:
                hidden = block.forward(hidden, batch)
            encoded = encoder.final_norm(hidden)
            for layer in cross_layers:
                layer.cache_encoder_output(encoded, batch)
            return encoded

        return encode


class _RecordedBlocks:
    """Runs the blocks in order. Each gets the batch of its cache group, with the angles of its rope.

    For decode steps there is a second recording. It takes in the head, and the embedding too, if they call nothing but
    kernels. Python then runs once in such a step, and not also between those parts.

    Where an image's features are added after the first layers too, steps with images run in stages that end there.
    """

    def __init__(self, model: NativeModel, modules: Transformer, max_length: int) -> None:
        blocks = modules.blocks
        streams = modules.streams
        groups = model.cache_layout.groups
        wanted = [(groups.index(block.spec.mixer.cache_spec), block.spec.mixer.rope) for block in blocks]
        kinds = list(dict.fromkeys(wanted))
        ropes = list(dict.fromkeys(rope for _, rope in kinds if rope))
        self._rotaries = [Rotary(rope, model.kernels.device, max_length) for rope in ropes]
        # For each batch that the stack takes: the index of its cache group, and that of its rope.
        self._kinds = [(group, ropes.index(rope) if rope else None) for group, rope in kinds]
        batch_of_block = [kinds.index(kind) for kind in wanted]

        def stage(numbers: range, hidden: Tensor, batches: Sequence[Batch]) -> Tensor:
            for number in numbers:
                hidden = blocks[number].forward(hidden, batches[batch_of_block[number]])
            return hidden

        def stack(hidden: Tensor, batches: Sequence[Batch]) -> Tensor:
            hidden = stage(range(len(blocks)), streams.split(hidden) if streams else hidden, batches)
            return streams.merge(hidden) if streams else hidden

        per_layer = model.spec.per_layer_embedding
        layer_inputs = per_layer.total_width if per_layer else 0
        width = model.spec.hidden_size
        self._record_stack = partial(model.kernels.record, stack, width, len(kinds), layer_inputs)

        self._vision = vision = model.spec.vision
        self._windows = [spec.window if isinstance(spec, PagedKV) else 0 for spec in groups]
        deepstack = min(vision.deepstack_layers, len(blocks)) if vision else 0
        borders = [*range(deepstack + 1), len(blocks)] if deepstack else []
        self._record_stages = [
            partial(model.kernels.record, partial(stage, range(*pair)), width, len(kinds), layer_inputs)
            for pair in pairwise(borders)
        ]

        embedding = model.spec.embedding
        is_look_up = embedding.scale == 1 and not embedding.positions and model.group.size == 1
        self.records_embedding = is_look_up and not per_layer
        self.records_head = model.spec.head.scale == 1

        def to_head(first: Tensor, batches: Sequence[Batch]) -> Tensor:
            unread_positions = first  # A plain look-up ignores them, and a recording has only the one input.
            hidden = modules.embedding(first, unread_positions) if self.records_embedding else first
            return modules.head(stack(hidden, batches))

        first_width = 0 if self.records_embedding else width
        self._record_to_head = partial(model.kernels.record, to_head, first_width, len(kinds), layer_inputs)

    def record(self) -> None:
        self._stack = self._record_stack()
        self._stages = [record() for record in self._record_stages]
        if self.records_head:
            self._to_head = self._record_to_head()

    def run(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        if not (images := inputs.images):
            return self._stack(hidden, self._batches(inputs))
        batches = self._batches_with_images(inputs, images)
        *first_stages, last_stage = self._stages or [self._stack]
        _, *additions = images.features.split(hidden.shape[1], dim=1)
        for stage, addition in zip(first_stages, additions, strict=False):
            hidden = stage(hidden, batches)
            hidden[images.rows] += addition
        return last_stage(hidden, batches)

    def run_to_head(self, first: Tensor, inputs: Inputs) -> Tensor:
        """Takes the ids if `records_embedding`, and otherwise the first hidden states."""
        return self._to_head(first, self._batches(inputs))

    def _batches(self, inputs: Inputs) -> list[Batch]:
        rotations = [rotary(inputs.positions, inputs.prompt_lengths) for rotary in self._rotaries]
        return self._rotated(inputs.batches, rotations)

    def _batches_with_images(self, inputs: Inputs, images: ImageInputs) -> list[Batch]:
        vision = self._vision
        assert vision
        batches = [
            replace(batch, key_ends=images.key_ends) if vision.is_bidirectional(window) else batch
            for batch, window in zip(inputs.batches, self._windows, strict=True)
        ]
        if not vision.rope:
            return self._batches(replace(inputs, batches=batches))
        lengths = inputs.prompt_lengths
        rotations = [rotary.on_axes(images.positions, lengths, vision.rope.axis_of) for rotary in self._rotaries]
        return self._rotated(batches, rotations)

    def _rotated(self, batches: list[Batch], rotations: list[Rotation]) -> list[Batch]:
        return [
            batches[group] if rope is None else batches[group].rotated(rotations[rope]) for group, rope in self._kinds
        ]


def load_model(
    spec: TransformerSpec,
    inventory: Inventory,
    kernels: Kernels,
    group: Group,
    progress: Callable[[float], None],
    adaptable: bool = False,
) -> NativeModel:
    modules = Transformer(spec, inventory, group.rank, group.size)
    load_weights(modules.planner, inventory.weights, kernels, group, progress, adaptable)
    return NativeModel(spec, modules, kernels, group)

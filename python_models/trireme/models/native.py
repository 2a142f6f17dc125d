"""Runs a Transformer's modules on one rank: loads them, gives them their caches, and records their blocks."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from trireme.checkpoint.bundle import Inventory
from trireme.distributed.group import Group
from trireme.kernels.interface import Batch, Kernels
from trireme.layers.biases import PositionBiases
from trireme.layers.cross_attention import CrossAttention
from trireme.layers.interfaces import CacheBinding
from trireme.layers.rotary import Rotary
from trireme.loader.load import load_weights
from trireme.models.cache import allocate_caches, allocate_index_cache
from trireme.models.inputs import Inputs
from trireme.models.transformer import Encoder, Transformer, TransformerSpec


class NativeModel:
    def __init__(self, spec: TransformerSpec, modules: Transformer, kernels: Kernels, group: Group) -> None:
        self.spec = spec
        self.kernels = kernels
        self.group = group
        self.cache_layout = spec.cache_layout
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
        self._decode = _RecordedBlocks(self, self._modules, max_length)
        if encoder := self._modules.encoder:
            self._encode = self._record_encoder(encoder, caches, biases)

    def forward(self, inputs: Inputs, rows: Tensor | None) -> Tensor:
        if (encoder := self._modules.encoder) and (prompts := inputs.encoder):
            with self.kernels.using_adapters(prompts.adapters):
                self._encode(encoder.embedding(prompts.ids, prompts.positions), prompts.batches)
        hidden = self._modules.embedding(inputs.ids, inputs.positions)
        if per_layer := self._modules.per_layer_embedding:
            layer_inputs = per_layer(inputs.ids, inputs.positions, hidden)
            inputs = replace(inputs, batches=[replace(batch, layer_inputs=layer_inputs) for batch in inputs.batches])
        hidden = self._decode(hidden, inputs)
        return hidden if rows is None else hidden[rows]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.group.join_columns(self._modules.head(hidden), self.spec.vocab_size).float()
        cap = self.spec.head.softcap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _record_encoder(
        self, encoder: Encoder, caches: list[Tensor], biases: PositionBiases
    ) -> Callable[[Tensor, Sequence[Batch]], Tensor]:
        """The recording runs the encoder on new prompts, and caches its output for every cross-attention layer."""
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

        return self.kernels.record(encode, self.spec.hidden_size, batches=1)


class _RecordedBlocks:
    """Runs the blocks in order. Each gets the batch of its cache group, with the angles of its rope."""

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

        def stack(hidden: Tensor, batches: Sequence[Batch]) -> Tensor:
            if streams:
                hidden = streams.split(hidden)
            for block, index in zip(blocks, batch_of_block, strict=True):
                hidden = block.forward(hidden, batches[index])
            return streams.merge(hidden) if streams else hidden

        per_layer = model.spec.per_layer_embedding
        layer_inputs = per_layer.total_width if per_layer else 0
        self._stack = model.kernels.record(stack, model.spec.hidden_size, len(kinds), layer_inputs)

    def __call__(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        rotations = [rotary(inputs.positions, inputs.prompt_lengths) for rotary in self._rotaries]
        batches = [
            inputs.batches[group] if rope is None else replace(inputs.batches[group], rotation=rotations[rope])
            for group, rope in self._kinds
        ]
        return self._stack(hidden, batches)


def load_model(
    spec: TransformerSpec, inventory: Inventory, kernels: Kernels, group: Group, progress: Callable[[float], None]
) -> NativeModel:
    modules = Transformer(spec, inventory, group.rank, group.size)
    load_weights(modules.planner, inventory.weights, kernels, group, progress)
    return NativeModel(spec, modules, kernels, group)

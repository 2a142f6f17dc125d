"""The bytes that a model reads for a token, and the arithmetic that it does for a prompt."""

from dataclasses import dataclass

from trireme.cli.bench.workloads import Workload
from trireme.config.options import ModelOptions
from trireme.layers.attention import AttentionSpec
from trireme.layers.mlp import MLPSpec
from trireme.loader.plan import MatrixPlan
from trireme.models.transformer import Transformer, TransformerSpec
from trireme.preflight.check import check
from trireme.preflight.setup import prepare


@dataclass(frozen=True)
class ModelWork:
    weight_bytes: int  # Of the blocks' matrices and the head. The embedding is only looked up.
    cache_bytes: int  # For each token of the context.
    block_parameters: int
    head_parameters: int
    query_features: int  # Of all heads in all blocks.

    def bytes_per_token(self, workload: Workload) -> int:
        """Read while one client decodes, at the answer's mean context."""
        return self.weight_bytes + self.cache_bytes * (workload.input_tokens + workload.new_tokens // 2)

    def prefill_operations(self, tokens: int) -> int:
        """Multiplications and additions. Attention is causal, and the head is applied to the last token alone."""
        pairs = tokens * (tokens + 1) // 2  # Of a query and a key that it sees.
        return 2 * (self.block_parameters * tokens + 2 * self.query_features * pairs + self.head_parameters)


def model_work(options: ModelOptions) -> ModelWork | None:
    """None unless the model is a dense decoder with full attention. What others read depends on the tokens."""
    setup = prepare(options)
    spec, inventory = setup.spec, setup.inventory()
    if not isinstance(spec, TransformerSpec) or not inventory or spec.encoder or spec.per_layer_embedding:
        return None
    query_features = 0
    for block in spec.blocks:
        if not isinstance(block.mixer, AttentionSpec) or block.mixer.window or not isinstance(block.mlp, MLPSpec):
            return None
        query_features += block.mixer.heads * block.mixer.head_dim

    itemsize = 4 if check(setup).dtype == "float32" else 2
    matrices = [plan for plan in Transformer(spec, inventory).planner.plans() if isinstance(plan, MatrixPlan)]
    # The vocabulary's tables are planned first: the embedding, and then the head unless it is the same table.
    head, *blocks = matrices if spec.head.tied else matrices[1:]
    return ModelWork(
        weight_bytes=sum(plan.nbytes(itemsize) for plan in (head, *blocks)),
        cache_bytes=spec.cache_layout.bytes_for_one(length=1, chunk=1, rank=0, ranks=1, itemsize=itemsize),
        block_parameters=sum(map(_parameters, blocks)),
        head_parameters=_parameters(head),
        query_features=query_features,
    )


def _parameters(plan: MatrixPlan) -> int:
    return sum(len(part.rows) * len(part.inputs) for part in plan.parts)

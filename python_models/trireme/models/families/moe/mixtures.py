"""Reads a mixture of experts from the config keys that most families use."""

from trireme.checkpoint.config import Config
from trireme.kernels.experts import RoutingRule
from trireme.layers.mlp import MLPSpec
from trireme.layers.moe import MoESpec, RouterSpec
from trireme.loader.experts import ExpertsSpec
from trireme.models.families import parts

_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
_DRAFTING_LAYER = "a layer that drafts further tokens"
MTP_MODULES = {r"mtp[._].*": _DRAFTING_LAYER}  # For `harmless`, where such layers have names of their own.


def experts(config: Config, size_key: str = "moe_intermediate_size") -> ExpertsSpec:
    activation = parts.activation(config)
    return ExpertsSpec(count=config.size(_COUNT_KEYS), size=config.size(size_key), activation=activation)


def checked(config: Config, moe: MoESpec) -> MoESpec:
    """Refuses counts with which no token could be routed."""
    rule, count = moe.router.rule, moe.experts.count
    if rule.groups > 1 and (count % rule.groups or count < rule.groups * rule.best_of_group):
        raise config.error(f"{count} experts do not make {rule.groups} groups. Fix the counts.", "n_group")
    if rule.top_groups > rule.groups:
        raise config.error(f"{rule.top_groups} of {rule.groups} groups cannot be chosen. Fix the counts.", "topk_group")
    if rule.top_k > (open_experts := count // rule.groups * rule.top_groups):
        problem = f"a token cannot choose {rule.top_k} of {open_experts} experts. Fix the counts."
        raise config.error(problem, "num_experts_per_tok")
    return moe


def softmax_mixture(config: Config, *, renormalize: bool, size_key: str = "moe_intermediate_size") -> MoESpec:
    """Mixtral's and Qwen's: the likeliest experts under a softmax."""
    rule = RoutingRule(top_k=config.size("num_experts_per_tok"), renormalize=renormalize)
    return checked(config, MoESpec(router=RouterSpec(rule=rule), experts=experts(config, size_key)))


def grouped_mixture(config: Config) -> MoESpec:
    """DeepSeek-V3's: sigmoid scores, a bias for choosing, groups of experts, and shared experts."""
    rule = RoutingRule(
        top_k=config.size("num_experts_per_tok"),
        scoring="sigmoid",
        renormalize=config.get("norm_topk_prob", bool, False),
        scale=config.get("routed_scaling_factor", float, 1.0),
        groups=config.size("n_group", 1),
        top_groups=config.size("topk_group", 1),
    )
    router = RouterSpec(rule=rule, choice_bias_names=("gate.e_score_correction_bias",))
    routed = experts(config)
    shared = shared_expert(routed, routed.size * config.get("n_shared_experts", int, 0), "shared_experts")
    return checked(config, MoESpec(router=router, experts=routed, shared=shared))


def shared_expert(routed: ExpertsSpec, size: int, module: str, *, bias: bool = False) -> MLPSpec | None:
    """A gated MLP with the routed experts' activation, or None if its size is 0."""
    if not size:
        return None
    inputs = (f"{module}.gate_proj", f"{module}.up_proj")
    output = f"{module}.down_proj"
    return MLPSpec(size=size, activation=routed.activation, bias=bias, input_names=inputs, output_name=output)


def sparse_layers(config: Config, dense_by_default: int) -> list[bool]:
    """Whether each layer has experts, as mlp_layer_types says. Without it, all have but for so many first ones."""
    count = parts.layer_count(config)
    if (kinds := config.nullable("mlp_layer_types", list[str])) is None:
        return [number >= dense_by_default for number in range(count)]
    if len(kinds) != count or not set(kinds) <= {"dense", "sparse"}:
        raise config.error(f"mlp_layer_types must say dense or sparse for each of {count} layers.", "mlp_layer_types")
    return [kind == "sparse" for kind in kinds]


def unused_layers(config: Config) -> dict[str, str]:
    """For `harmless`: the layers that predict further tokens, which transformers does not load either."""
    count = parts.layer_count(config)
    drafts = max(config.get(("num_nextn_predict_layers", "num_mtp_layers"), int, 1), 1)
    numbers = "|".join(map(str, range(count, count + drafts)))
    return {rf"(layers\.({numbers})|mtp)\..*": _DRAFTING_LAYER}

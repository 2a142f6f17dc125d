"""The text models of Qwen-VL. Their rope has three axes, and text has the same position on all of them."""

from trireme.checkpoint.config import Config
from trireme.models.families.moe import mixtures
from trireme.models.families.moe.qwen import qwen3_moe_text
from trireme.models.families.qwen import qwen2, qwen3
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

family("qwen2_vl_text")(qwen2)
family("qwen2_5_vl_text")(qwen2)


@family("qwen3_vl_text")
def qwen3_vl_text(config: Config) -> TransformerSpec:
    """It has no sliding window."""
    return qwen3(config.overridden(use_sliding_window=False, max_window_layers=0))


@family("qwen3_vl_moe_text")
def qwen3_vl_moe_text(config: Config) -> TransformerSpec:
    """It has no sliding window, and always renormalizes its experts' weights."""
    moe = mixtures.softmax_mixture(config, renormalize=True)
    return qwen3_moe_text(config.overridden(use_sliding_window=False), moe)

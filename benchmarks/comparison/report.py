"""Works out the ratios that count from one workload's figures."""

from collections.abc import Mapping

from comparison.model_work import ModelWork
from comparison.sides import PEERS, Side
from trireme.cli.bench.run import Figures
from trireme.cli.bench.workloads import Workload

Results = Mapping[Side, Figures]


def leads(workload: Workload, results: Results) -> list[str]:
    """Trireme's over the best peer of equal precision."""
    lines = []
    for ours in (side for side in results if side.program == "trireme"):
        peers = [side for side in results if side.program in PEERS and side.quantize == ours.quantize]
        if peers:
            best = max(peers, key=lambda side: _speed(workload, results[side]))
            ratio = _ratio(workload, results[ours], results[best])
            lines.append(f"{ours.name} over the best of {len(peers)} peers, {best.name}: {ratio}")
    return lines


def own_ratios(workload: Workload, results: Results) -> list[str]:
    """What quantization gains, what Triton and the gateway each keep, and one commit against another."""
    pairs = []
    for side in results:
        if side.program == "trireme":
            if side.scheme:
                pairs.append((side, Side("trireme")))
            pairs += [(side, Side("engine", side.scheme)), (side, Side("trireme-other", side.scheme))]
        if side.program == "trireme-gateway":
            pairs += [(side, Side("trireme", side.scheme)), (side, Side("trireme-other-gateway", side.scheme))]
    return [
        f"{side.name} over {base.name}: {_ratio(workload, results[side], results[base])}"
        for side, base in pairs
        if base in results
    ]


def read_share(workload: Workload, figures: Figures, work: ModelWork, limit: float) -> str:
    """Of the `limit` in bytes a second, while one client decodes."""
    assert figures.per_token_ms
    size = work.bytes_per_token(workload)
    reached = size / (figures.per_token_ms / 1e3)
    return (
        f"{figures.target} reads {size / 1e6:.0f} MB a token in {figures.per_token_ms:.2f} ms: "
        f"{reached / 1e9:.1f} of {limit / 1e9:.1f} GB/s, {reached / limit:.0%}"
    )


def product_share(workload: Workload, figures: Figures, work: ModelWork, limit: float) -> str:
    """Of the `limit` in operations a second, until one client's first token."""
    operations = work.prefill_operations(workload.input_tokens)
    reached = operations / (figures.first_token_ms / 1e3)
    return (
        f"{figures.target} prefills {operations / 1e9:.0f} GFLOP in {figures.first_token_ms:.0f} ms: "
        f"{reached / 1e9:.0f} of {limit / 1e9:.0f} GFLOP/s, {reached / limit:.0%}"
    )


def _speed(workload: Workload, figures: Figures) -> float:
    """Tokens a second. A workload of one new token is judged by its median request, as the plot has it."""
    return 1e3 / figures.first_token_ms if workload.new_tokens == 1 else figures.tokens_per_second


def _ratio(workload: Workload, ours: Figures, theirs: Figures) -> str:
    ratio = f"{_speed(workload, ours) / _speed(workload, theirs):.2f}x"
    if workload.new_tokens == 1:
        return f"{ratio} ({ours.first_token_ms:.0f} against {theirs.first_token_ms:.0f} ms)"
    return f"{ratio} ({ours.tokens_per_second:.1f} against {theirs.tokens_per_second:.1f} tokens/s)"

"""The fixtures of the `canitoolcall` package, judged by its own checks. docs/agents.md explains each miss."""

from canitoolcall.results import Status

from benchmarks.conformance.tool_fixtures import judge_all

MISSES = {
    "deepseek/sglang-v4-self-closing-invoke",
    "glm/glm47-missing-last-close-arg-value",
    "gpt-oss/llamacpp-builtin-python-recipient",
    "kimi/k2i-vllm-noise-between-markers",
    "llama/l3-truncated-inside-parameters",
    "llama/l4-truncated-missing-close-bracket",
}


def test_only_the_known_fixtures_are_missed():
    verdicts = {id: status for id, (status, _) in judge_all().items()}
    assert {id for id, status in verdicts.items() if status not in (Status.PASS, Status.SOFT_PASS)} == MISSES
    assert sum(status is Status.PASS for status in verdicts.values()) >= 0.97 * len(verdicts)

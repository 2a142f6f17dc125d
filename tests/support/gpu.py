"""Where tests/gpu runs: on a GPU, or in the Triton language's interpreter, which has no bfloat16."""

import os

import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
DTYPES = [torch.float16, torch.float32 if INTERPRETED else torch.bfloat16]

if INTERPRETED:
    from tests.support import interpreter

    interpreter.speed_up()


def assert_close(actual, expected, dtype, roundings=4):
    """Within a few roundings at the size of the largest value."""
    tolerance = roundings * max(torch.finfo(dtype).eps, 2e-6) * float(expected.abs().max())
    torch.testing.assert_close(actual.float().cpu(), expected.float().cpu(), rtol=0, atol=tolerance)

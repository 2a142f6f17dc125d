"""Real text for the benchmarks: Query 31 of Isaac Newton's Opticks (1730), which is in the public domain."""

from pathlib import Path

from trireme.preflight.setup import Setup

WINDOW = 512


def text() -> str:
    paragraphs = Path(__file__).with_name("opticks.txt").read_text().split("\n\n")
    return "\n\n".join(" ".join(each.split()) for each in paragraphs)


def windows(setup: Setup) -> list[list[int]]:
    ids = setup.tokenizer().encode(text(), False)
    return [ids[start : start + WINDOW] for start in range(0, len(ids) - WINDOW + 1, WINDOW)]

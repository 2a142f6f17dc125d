"""Keeps the ensemble's steps from reading each other's token ids with different vocabularies.

Triton replaces each step as soon as its successor has loaded, and keeps a step whose successor fails. So after a build
for another checkpoint, the new `tokenizer` meets the old `llm`, whose answer would be nonsense.
"""

import hashlib

from trireme.text.tokenizer import Tokenizer

MIXED_BUILDS = (
    "The model is being replaced by one with another tokenizer. Send the request again later. "
    "If this lasts, one of the ensemble's steps failed to load: see Triton's log, build again and load again."
)


def vocabulary_of(tokenizer: Tokenizer) -> str:
    """A digest, which a chat template has no part in."""
    return hashlib.sha256(tokenizer.to_json().encode()).hexdigest()[:16]


def differs(of_request: str, own: str) -> bool:
    """A request that did not come from `tokenizer` names none."""
    return of_request not in ("", own)

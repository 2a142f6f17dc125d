"""The raw bytes of a token that holds only part of a UTF-8 character, and so has no text of its own."""

import re

from trireme.text.tokenizer import Tokenizer

# A byte-level vocabulary, such as GPT-2's, spells a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + n): byte for n, byte in enumerate(_UNPRINTABLE)}
_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")  # As SentencePiece spells one.


def spelling_of(tokenizer: Tokenizer, id: int) -> str:
    """A token as the vocabulary has it, such as "Ġthe". Empty for an id that has no token."""
    return str(tokenizer._backend.id_to_token(id) or "")


def raw_bytes(tokenizer: Tokenizer, id: int) -> bytes | None:
    """None for a token of whole characters, whose bytes are those of its text."""
    if "\ufffd" not in tokenizer.token_text(id):
        return None
    spelling = spelling_of(tokenizer, id)
    if match := _FALLBACK_BYTE.fullmatch(spelling):
        return bytes.fromhex(match[1])
    if all(character in _BYTE_OF for character in spelling):
        return bytes(_BYTE_OF[character] for character in spelling)
    return None

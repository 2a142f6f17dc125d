"""The encoder cache: the features of recent images, so that a chat's next turn does not encode them again."""

from collections import OrderedDict
from collections.abc import Set

from torch import Tensor

_CAPACITY_BYTES = 256 << 20


class EncoderCache:
    def __init__(self) -> None:
        self.features: OrderedDict[bytes, Tensor] = OrderedDict()  # By digest. The longest unused come first.
        self._bytes = 0

    def use(self, digest: bytes) -> bool:
        """Whether it has that image, which then counts as the latest."""
        if found := digest in self.features:
            self.features.move_to_end(digest)
        return found

    def add(self, digest: bytes, features: Tensor, needed: Set[bytes]) -> None:
        """Images that running sequences are about to read stay, even beyond the capacity."""
        self.features[digest] = features
        self._bytes += features.nbytes
        for old in [old for old in self.features if old not in needed]:
            if self._bytes > _CAPACITY_BYTES:
                self._bytes -= self.features.pop(old).nbytes

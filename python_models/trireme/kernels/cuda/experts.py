"""The kernels of mixtures of experts."""

from trireme.kernels.interface import Implementations

IMPLEMENTATIONS: Implementations = {}

"""The kernels of latent attention."""

from trireme.kernels.interface import Implementations

IMPLEMENTATIONS: Implementations = {}

"""The parts of peers.py: how each side starts, and what is worked out from its figures."""

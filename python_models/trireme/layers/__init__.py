"""The modules that models are made of.

They import no torch, so that `trireme check` can build them and measure their plans. Only the tables of
positions, rotary.py and biases.py, need it, and the model makes those after loading.
"""

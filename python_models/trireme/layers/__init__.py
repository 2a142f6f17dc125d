"""The modules that models are made of. They import no torch, so that `trireme check` can plan their weights."""

"""The kernels that only Qwen4 needs: its indexer, its residual streams and its n-grams."""

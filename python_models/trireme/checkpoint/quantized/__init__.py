"""Quantized weights: the formats that checkpoints store them in, and quantization while loading."""

"""GGUF, llama.cpp's format: one file with a model's settings, tokenizer and weights. docs/gguf.md describes it."""

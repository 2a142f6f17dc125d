"""Finds checkpoints and LoRA adapters, lists their tensors from the headers, and reads them."""

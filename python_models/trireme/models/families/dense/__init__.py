"""Dense decoders that differ from Llama in a few settings. Relatives share a file."""

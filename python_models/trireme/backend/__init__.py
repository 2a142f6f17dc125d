"""The Triton models, which run in its Python backend: tokenizer, llm, detokenizer and ensemble_unary."""

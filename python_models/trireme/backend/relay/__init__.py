"""The inside of `llm`: what lies between Triton's requests and the engine."""

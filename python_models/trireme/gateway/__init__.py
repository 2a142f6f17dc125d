"""The HTTP server that offers TGI's and OpenAI's APIs. It reaches the model only through Triton's gRPC service."""

"""The routes of Hugging Face's text-generation-inference (TGI)."""

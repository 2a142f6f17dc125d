"""From a prompt to token ids, and from generated ids back to text. Needs neither torch nor transformers."""

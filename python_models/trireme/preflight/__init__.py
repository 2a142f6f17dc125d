"""What can be known before serving: the limits, the check, the cache's size and the comparison with transformers."""

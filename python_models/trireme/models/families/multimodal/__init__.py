"""Models that also take images or sound. Only their text models are served. wrappers.py lists them."""

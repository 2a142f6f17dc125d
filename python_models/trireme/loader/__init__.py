"""Plans which slices of which tensors a rank needs, and loads them."""

"""`trireme bench`: load generation against a running server, its peers and transformers."""

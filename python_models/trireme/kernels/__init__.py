"""The operations that layers are made of, and three back ends that run them: reference, cpu and cuda."""

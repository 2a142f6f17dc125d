"""Flags, sampling parameters, limits and errors: the tables that everything else reads."""

"""Runs chat templates, and finds out what each one expects of a chat."""

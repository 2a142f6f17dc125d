"""The HTTP APIs. Each dialect turns its requests into SamplingParams, and renders the events that come back."""

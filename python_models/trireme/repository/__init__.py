"""Writes Triton model repositories, and finds and runs the tritonserver that serves them."""

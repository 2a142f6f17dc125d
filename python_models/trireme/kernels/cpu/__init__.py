"""The C++ kernels for CPUs, and the Python that lays out their operands."""

"""The CPU kernels and the logic around them as a C library, for hosts with no Python."""

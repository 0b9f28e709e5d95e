"""The fused operations of the forward pass, in three kernel sets (reference, cpu, triton) that implement api.py."""

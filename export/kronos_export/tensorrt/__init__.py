"""Adding TensorRT engines to a bundle at export."""

"""Writing the forward pass as ONNX graphs."""

"""Writing the forward pass as ONNX graphs, and checking the graph that holds a whole forecast."""

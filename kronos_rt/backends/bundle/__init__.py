"""Running an exported bundle, on ONNX Runtime or TensorRT. Nothing here imports torch or numba."""

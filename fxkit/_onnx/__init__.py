"""ONNX files in which a box is one node. Only ``to_onnx`` is imported with fxkit."""

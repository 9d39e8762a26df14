"""Private parts of the exporters: of ``torch.onnx``, and of the files of ``torch.export``."""

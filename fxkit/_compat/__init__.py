"""Every private PyTorch name that fxkit uses, found by feature and never by version.

It is a package so that Dynamo, Inductor and ONNX are imported only by the code that needs them.
"""

"""What an operator computes, for those who do not want to call it.

``python_body`` is the one source: a Python function that takes an operator's arguments, returns its
results, and calls only PyTorch. Each user traces it at the level of the graph that it goes into:

==================================  ==============================================================
``body``, ``dissolve`` after AOT    ``aten_body``: functional ATen operators, below autograd
``backend``                         ATen operators above autograd, in Dynamo's fake mode
``dissolve`` of a lowered module    fxkit's tracer, which follows ``train()`` and ``eval()``
``to_onnx``                         the ONNX exporter, which needs the ``symbolic``s inside
==================================  ==============================================================

``inline`` then puts a traced body in the place of its node.
"""

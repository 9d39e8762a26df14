"""How a run learns of the things that a model does and no PyTorch mode reports.

``patches`` replaces attributes of PyTorch and of Python, such as ``nn.Module.__call__``.
``call_sites`` has the stand-ins for ``len``, ``isinstance`` and their like, and ``functions`` puts
them into each function that really runs. All of them report to the ``listener`` of this thread.
"""

"""Keep a function or module as one node, from torch.fx to AOTAutograd, Inductor and ONNX."""

from fxkit._errors import FxkitError, GuardError, LoweringError, TraceError

__all__ = ["FxkitError", "GuardError", "LoweringError", "TraceError"]

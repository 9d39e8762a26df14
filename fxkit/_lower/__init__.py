"""Replace tagged nodes with calls to ``torch.library`` operators."""

from fxkit._lower.lower import lower

__all__ = ["lower"]

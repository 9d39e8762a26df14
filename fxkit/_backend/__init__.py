"""A backend of ``torch.compile`` that shows boxes to passes, and then opens them."""

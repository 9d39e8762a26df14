"""Define operators in ``torch.library``, with their real, fake and autograd kernels."""

"""The private parts of ``make_fx``, of AOTAutograd and of ``torch.compile``'s backends."""

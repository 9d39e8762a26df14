"""Find out what a body does with operands like the given ones."""

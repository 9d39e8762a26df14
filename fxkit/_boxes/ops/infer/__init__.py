"""Find out what a body does with operands of some kind: its sizes, views, writes and gradients."""

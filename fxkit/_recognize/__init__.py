"""Find a box in a graph by what it computes."""

"""From tagged nodes to operators and back, and the graphs and files that hold operators."""

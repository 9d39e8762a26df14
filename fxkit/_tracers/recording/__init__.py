"""What every kind of run needs to write a graph."""

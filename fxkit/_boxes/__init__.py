"""What is kept as one node, and how its calls are intercepted."""

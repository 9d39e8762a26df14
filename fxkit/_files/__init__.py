"""Files that hold operators and graphs."""

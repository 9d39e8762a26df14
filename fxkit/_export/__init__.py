"""Export a call that passes or returns objects, such as a cache."""

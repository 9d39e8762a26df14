"""How a tracer learns what the model does."""

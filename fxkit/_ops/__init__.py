"""From a callable and a call to an operator."""

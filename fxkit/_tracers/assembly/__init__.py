"""From the graphs of single runs to one module."""

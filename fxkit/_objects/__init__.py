"""Python objects: walking them, comparing them, and undoing what a run did to them."""

"""A model's forward and backward graphs, as AOTAutograd traces them."""

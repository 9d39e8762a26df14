"""What the forward and the backward operator do on every step."""

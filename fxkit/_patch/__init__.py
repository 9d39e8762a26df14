"""Put boxes into a live model."""

"""A graph in Paddle's own ops."""

"""A graph in torch's own ops."""

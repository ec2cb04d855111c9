"""A module or an exported program as a graph."""

"""A Layer or a program as a graph."""

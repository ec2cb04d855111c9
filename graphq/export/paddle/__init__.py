"""A graph as a program that stock Paddle runs."""

"""Giving more bits to the operands that do most harm, until a model is accurate enough."""

"""The sources of models. Each has the same parts under the same names."""

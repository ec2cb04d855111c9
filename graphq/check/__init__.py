"""What judging a graph against a model takes: inputs to try, and a measure of agreement."""

"""Writing text a token at a time, by a step that is derived from the graph of a whole text."""

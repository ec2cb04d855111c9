"""What ``generate`` of transformers asks of a model. The library is imported only at a cache."""

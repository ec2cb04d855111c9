"""From a user's model to its checked and quantized form."""

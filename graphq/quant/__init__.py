"""From a float graph and some data to a graph with quantize and dequantize nodes."""

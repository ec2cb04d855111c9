"""From a graph to groups of fused work, with a layout for every value that is stored."""

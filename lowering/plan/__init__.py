"""From a graph to fusions: simplify it, cut it into regions, and fuse each of those."""

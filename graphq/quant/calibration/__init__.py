"""What the data shows of each tensor."""

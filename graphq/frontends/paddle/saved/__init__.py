"""Inference programs on disk."""

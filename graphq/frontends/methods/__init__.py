"""The user's own methods and attributes, on a result that has no float weights."""

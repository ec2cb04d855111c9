"""The one exception that graphq raises on purpose."""


class GraphqError(Exception):
    """Something graphq was given cannot be used. The message names the cause and the fix."""

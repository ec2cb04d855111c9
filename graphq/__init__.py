"""graphq makes trained torch and Paddle models small and fast on CPUs."""

from graphq.errors import GraphqError

__all__ = ["GraphqError"]

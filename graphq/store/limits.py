"""What a .graphq file may hold. Each limit is far above real models, and is in the manual."""

from __future__ import annotations

from graphq.errors import GraphqError

HEADER_BYTES = 64 << 20
FILE_BYTES = 64 << 30
TENSOR_BYTES = 8 << 30
NODES = 250_000
FLOW_WORK = 10_000_000
RANK = 16
NESTING = 64
INTEGER = 2**31 - 1
SIZE_TERMS = 1024
SIZE_CHARACTERS = 50_000
# Bounds the time spent on size arithmetic in a whole graph, which the limits above do not.
SIZE_WORK = 300_000_000


def at_most(value: int, limit: int, what: str) -> None:
    if value > limit:
        raise GraphqError(f"{what} is {value:,}, over the format's limit of {limit:,}.")


def require(condition: object, why: str) -> None:
    if not condition:
        raise GraphqError(f"{why}.")

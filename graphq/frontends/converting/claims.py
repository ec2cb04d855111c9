"""A converter claims an op by returning. If it raises, the op is a host op."""

from __future__ import annotations

from graphq.errors import GraphqError

MISREAD = (GraphqError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
"""What reading a program in an unexpected form may raise."""

KERNEL_DTYPES = {"float32", "float64", "int64", "int32", "int8", "uint8", "bool"}


def require(condition: object) -> None:
    if not condition:
        raise GraphqError("This form of the op has no equal in graphq.")

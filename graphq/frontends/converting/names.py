"""A file keeps no layers, but the names of its weights tell of them."""

from __future__ import annotations

import re

_WEIGHT_SUFFIX = re.compile(
    r"(\.[wb]_\d+|[._](weights?|bias|scale|offset|mean|variance))(\b|_).*|$"
)


def layer_named(parameter: str) -> str:
    return _WEIGHT_SUFFIX.sub("", parameter, count=1)

"""Vectors whose lanes are no power of two, such as 48 channels.

LLVM passes one to another block lane by lane. So it goes there padded to a power of two, and each
block that reads it takes the padding off.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

_NAME, _LABEL = re.compile(r"%v\d+"), re.compile(r"^(\w+:\n)", re.MULTILINE)


def even(lanes: int) -> int:
    return 1 << (lanes - 1).bit_length()


def _resized(name: str, scalar: str, lanes: int, wanted: int) -> str:
    order = ", ".join(f"i32 {i if i < lanes else 'poison'}" for i in range(wanted))
    vector = f"<{lanes} x {scalar}>"
    return f"shufflevector {vector} {name}, {vector} poison, <{wanted} x i32> <{order}>"


def padded_between_blocks(text: str, vectors: Mapping[str, tuple[str, int]]) -> str:
    """``vectors`` has the scalar type and the lanes of each, by its name."""
    blocks, passed = _LABEL.split(text) if vectors else [text], dict[str, str]()
    for number, block in enumerate(blocks):
        for name in dict.fromkeys(_NAME.findall(block)):
            if name in vectors and f"{name} =" not in block:
                (scalar, lanes), own = vectors[name], f"{name}.{number}"
                passed[name] = f"{name}.even = {_resized(name, scalar, lanes, even(lanes))}"
                narrowed = f"{own} = {_resized(f'{name}.even', scalar, even(lanes), lanes)}\n"
                blocks[number] = narrowed + re.sub(rf"{name}(?![\d.])", own, blocks[number])
    text = "".join(blocks)
    for name, padding in passed.items():
        end = text.index("\n", text.index(f"{name} ="))
        text = f"{text[:end]}\n{padding}{text[end:]}"
    return text

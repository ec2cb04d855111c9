"""From ELF objects to one image that runs at any page.

A function refers only to its own constants, and by their distance, so nothing is left to do when
the image is loaded. That spares a serving process LLVM, whose linker alone takes 50 MB.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from typing import NamedTuple

from graphq.errors import GraphqError
from graphq.lowering.runtime.code import MachineCode

_SYMBOL_TABLE, _RELOCATIONS = 2, 4
_IN_MEMORY = 2
_GLOBAL_FUNCTION = 0x12
_CACHE_LINE = 64


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


_Patch = Callable[[int, int], int]
"""From the address that is meant, and that of a 32-bit word, to the bits to set in the word."""


def _distance(target: int, place: int) -> int:
    return (target - place) & 0xFFFFFFFF


def _pages_apart(target: int, place: int) -> int:
    pages = (target >> 12) - (place >> 12)
    return (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _within_page(unit: int) -> _Patch:
    return lambda target, _: (target & 0xFFF) // unit << 10


_PATCHES: dict[int, _Patch] = {
    2: _distance,  # R_X86_64_PC32
    4: _distance,  # R_X86_64_PLT32
    261: _distance,  # R_AARCH64_PREL32
    275: _pages_apart,  # R_AARCH64_ADR_PREL_PG_HI21
    277: _within_page(1),  # R_AARCH64_ADD_ABS_LO12_NC
    278: _within_page(1),  # R_AARCH64_LDST8_ABS_LO12_NC, and those for wider loads
    284: _within_page(2),
    285: _within_page(4),
    286: _within_page(8),
    299: _within_page(16),
}


def linked(objects: Iterable[bytes]) -> MachineCode:
    """Each object has one global function, which is its entry."""
    image = bytearray()
    entries = tuple(_append(image, elf) for elf in objects)
    return MachineCode(bytes(image), entries)


def _append(image: bytearray, elf: bytes) -> int:
    table, count = struct.unpack_from("<Q12xH", elf, 0x28)
    headers = struct.iter_unpack("<IIQQQQIIQQ", elf[table : table + 64 * count])
    sections = [_Section(*fields) for fields in headers]
    contents = [elf[section.offset : section.offset + section.size] for section in sections]
    starts = {}
    for number, section in enumerate(sections):
        if section.flags & _IN_MEMORY:
            image += bytes(-len(image) % max(section.alignment, _CACHE_LINE))
            starts[number] = len(image)
            image += contents[number]

    [at] = [number for number, section in enumerate(sections) if section.type == _SYMBOL_TABLE]
    symbols = list(struct.iter_unpack("<IBxHQ8x", contents[at]))

    def address(symbol: int) -> int:
        name, _, section, value = symbols[symbol]
        if section not in starts:
            called = contents[sections[at].link][name:].partition(b"\0")[0]
            raise _unlinkable(f"would call {called.decode()}")
        return starts[section] + int(value)

    for section, content in zip(sections, contents, strict=True):
        if section.type == _RELOCATIONS:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", content):
                _relocate(image, kind, address(symbol) + addend, starts[section.info] + offset)
    [entry] = [number for number, symbol in enumerate(symbols) if symbol[1] == _GLOBAL_FUNCTION]
    return address(entry)


def _relocate(image: bytearray, kind: int, target: int, place: int) -> None:
    if kind not in _PATCHES:
        raise _unlinkable(f"has an ELF relocation of type {kind}")
    [word] = struct.unpack_from("<I", image, place)
    struct.pack_into("<I", image, place, word | _PATCHES[kind](target, place))


def _unlinkable(why: str) -> GraphqError:
    return GraphqError(
        f"A generated kernel {why}, which cannot be linked. Please report this with the model; "
        "GRAPHQ_TARGET=generic may avoid it."
    )

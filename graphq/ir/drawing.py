"""Graphs as SVG: boxes in rows, with each box below all that it reads."""

from __future__ import annotations

import html
import math
import statistics
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import networkx as nx

from graphq.ir.node import Node

_WIDTH, _HEIGHT, _GAP, _LANE = 190, 38, 20, 12
_LONGEST_LINE = 30
_COLOURS = {
    "plain": ("#f5f7f9", "#9aa5b1"),
    "source": ("#ffffff", "#9aa5b1"),
    "weights": ("#dbe8f7", "#2f6fbd"),
    "host": ("#fdf3ea", "#c2570c"),
    "marked": ("#ffe9a8", "#a87900"),
}
_KINDS = {"input": "source", "host": "host"}
_KINDS |= dict.fromkeys(["conv", "conv_transpose", "linear"], "weights")

_Network: TypeAlias = "nx.DiGraph[Hashable]"


@dataclass(frozen=True)
class Box:
    """What is shown of one vertex. ``hint`` appears under the pointer."""

    title: str
    detail: str = ""
    hint: str = ""
    kind: str = "plain"


def graph_svg(nodes: Sequence[Node], marked: Collection[Node] = ()) -> str:
    """Constants, and ops on constants alone, are left out: they show in their reader's hint."""
    network: _Network = nx.DiGraph()
    marked = set(marked)
    for node in nodes:
        operands = [x for x in node.inputs if x in network]
        is_fixed = node.is_const or (node.op.name == "dequantize" and not operands)
        if not is_fixed or node in marked:
            network.add_node(node, box=_box(node, node in marked))
            network.add_edges_from((operand, node) for operand in operands)
    return svg(network)


def _box(node: Node, is_marked: bool) -> Box:
    name = node.op_name
    layer = node.attrs["name"] if name == "input" else node.layer
    hidden = ("call", "results", "state", "type", "name", "value")
    hint = [
        f"{name}({', '.join(str(x.type) for x in node.inputs)})",
        *(f"{key}={value}" for key, value in node.attrs.items() if key not in hidden),
        "" if node.op.has_items else f"gives {node.type}",
        " + ".join(filter(None, (layer, *node.origin.fused))),
    ]
    source = node.inputs[0] if node.op.name == "item" else node
    kind = "marked" if is_marked else _KINDS.get(source.op.name, "plain")
    return Box(name, layer or str(node.type), "\n".join(filter(None, hint)), kind)


def svg(network: _Network) -> str:
    """``network`` is acyclic, lists each vertex after those it reads, and gives each a ``box``."""
    rows = _rows(network)
    above = _with_lanes(network, rows)
    middles = _middles(network, rows, above)
    lines, drawn = [], set()
    for end in network:
        for vertex in above[end]:
            path = f"M{middles[end]} {_top(rows[end])}"
            lower = end
            while True:
                x, y = middles[vertex], _top(rows[lower])
                if x != middles[lower]:
                    bend = y - _GAP // 2
                    path += f"V{y}C{middles[lower]} {bend} {x} {bend} {x} {y - _GAP}"
                if vertex in network or vertex in drawn:
                    break
                drawn.add(vertex)
                lower, (vertex,) = vertex, above[vertex]
            lines.append(f"{path}V{_top(rows[vertex])}")
    boxes = [_shape(network.nodes[v]["box"], middles[v], _top(rows[v])) for v in network]
    width = max((x + _width(network, v) // 2 for v, x in middles.items()), default=0) + _GAP
    height = _top(max(rows.values(), default=0) + 1)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" aria-label="A graph of {len(boxes)} nodes" '
        'font-family="sans-serif" text-anchor="middle">'
        '<rect width="100%" height="100%" fill="#fff"/>'
        f'<path d="{"".join(lines)}" fill="none" stroke="#7b8794"/>{"".join(boxes)}</svg>'
    )


def _top(row: int) -> int:
    return _GAP + row * (_HEIGHT + _GAP)


def _width(network: _Network, vertex: Hashable) -> int:
    return _WIDTH if vertex in network else 0


def _rows(network: _Network) -> dict[Hashable, int]:
    """Each vertex as low as its readers allow, so that side branches stay by where they join."""
    heights: dict[Hashable, int] = {}
    for vertex in reversed(list(network)):
        heights[vertex] = 1 + max((heights[user] for user in network.succ[vertex]), default=-1)
    tallest = max(heights.values(), default=0)
    return {vertex: tallest - heights[vertex] for vertex in network}


def _with_lanes(network: _Network, rows: dict[Hashable, int]) -> dict[Hashable, list[Hashable]]:
    """What each vertex hangs from. A long edge gets a lane in each row, added to ``rows``."""
    above: dict[Hashable, list[Hashable]] = {vertex: [] for vertex in network}
    for source in network:
        lane = source
        for user in sorted(network.succ[source], key=rows.__getitem__):
            for row in range(rows[lane] + 1, rows[user]):
                above[source, row], rows[source, row] = [lane], row
                lane = source, row
            above[user].append(lane)
    return above


def _middles(
    network: _Network, rows: dict[Hashable, int], above: dict[Hashable, list[Hashable]]
) -> dict[Hashable, int]:
    """Each row is packed from the left, in the order of what its vertices hang from."""
    by_row: dict[int, list[Hashable]] = {}
    for vertex, row in rows.items():
        by_row.setdefault(row, []).append(vertex)
    middles: dict[Hashable, int] = {}

    def wish(vertex: Hashable) -> float:
        return statistics.fmean([middles[x] for x in above[vertex]] or [math.inf])

    for row in sorted(by_row):
        left = _GAP
        for vertex in sorted(by_row[row], key=wish):
            middles[vertex] = left + _width(network, vertex) // 2
            left += _width(network, vertex) + _LANE
    return middles


def _shape(box: Box, middle: int, top: int) -> str:
    fill, stroke = _COLOURS[box.kind]
    title = top + (16 if box.detail else 23)
    return (
        f'<g class="{box.kind}"><title>{_text(box.hint or box.title)}</title>'
        f'<rect x="{middle - _WIDTH // 2}" y="{top}" width="{_WIDTH}" height="{_HEIGHT}" rx="6" '
        f'fill="{fill}" stroke="{stroke}"/>'
        f'<text x="{middle}" y="{title}" font-size="12" font-weight="600" fill="#1d2530">'
        f"{_text(_shortened(box.title))}</text>"
        f'<text x="{middle}" y="{top + 30}" font-size="10" fill="#4a5564">'
        f"{_text(_shortened(box.detail))}</text></g>"
    )


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_LINE else f"…{text[1 - _LONGEST_LINE :]}"


def _text(text: str) -> str:
    """XML has no form for most control characters."""
    return html.escape("".join(c if c.isprintable() or c == "\n" else "?" for c in text))

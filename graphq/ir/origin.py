"""Where a node came from."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Origin:
    """``layer`` is the user's name for the place, and ``fused`` names the layers folded into it.

    ``parameters`` are the paths in the user's model of the weights that the node holds or stands
    for. ``position`` is set while a graph is lowered: that of the node in it which this one helps
    to compute. A file holds neither.
    """

    layer: str = ""
    fused: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    position: int | None = None

    def absorbing(self, others: Iterable[Origin]) -> Origin:
        """Of a node that has taken over the work of ``others``."""
        names, parameters = dict.fromkeys(self.fused), dict.fromkeys(self.parameters)
        for other in others:
            names.update(dict.fromkeys((other.layer, *other.fused)))
            parameters.update(dict.fromkeys(other.parameters))
        fused = tuple(name for name in names if name not in ("", self.layer))
        return replace(self, fused=fused, parameters=tuple(parameters))


NOWHERE = Origin()

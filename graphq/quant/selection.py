"""Which settings each of the user's layers gets, from ``qconfig``, ``skip`` and a model's marks."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from graphq.errors import GraphqError
from graphq.frontend import Marks
from graphq.ir import Graph
from graphq.quant.config import QConfig

Selector: TypeAlias = str | type
"""Names layers: by path, by glob or by class."""

QConfigs: TypeAlias = "QConfig | Mapping[Any, QConfig | None] | None"

Choice: TypeAlias = QConfig | str
"""A layer's settings, or else the reason why it stays in float."""

_PATH, _GLOB, _TYPE = 2, 1, 0


def lineage(path: str) -> list[str]:
    """``path`` and its parents, nearest first, down to the root ``""``."""
    parts = path.split(".") if path else []
    return [".".join(parts[:count]) for count in range(len(parts), -1, -1)]


@dataclass(frozen=True)
class Layers:
    """Every layer path of a model, the class of those that have one, and other names for some."""

    paths: frozenset[str]
    types: Mapping[str, type]
    aliases: Mapping[str, str]

    @classmethod
    def of(
        cls, names: Iterable[str], types: Mapping[str, type], aliases: Mapping[str, str] = {}
    ) -> Layers:
        paths = frozenset(p for name in ("", *names, *types) for p in lineage(name))
        return cls(paths, types, {name: path for name, path in aliases.items() if path in paths})

    def matches(self, selector: Selector) -> dict[str, tuple[int, int]]:
        """The layers that ``selector`` names, each with how specifically."""
        if isinstance(selector, str) and selector in self.paths:
            return {selector: (_PATH, 0)}
        if isinstance(selector, str) and selector in self.aliases:
            return {self.aliases[selector]: (_PATH, 0)}
        if isinstance(selector, str) and set(selector) & set("*?["):
            found = {path for path in self.paths if path and fnmatchcase(path, selector)}
            # "blocks.*" names the blocks. What is inside them inherits, so it can be overridden.
            tops = (path for path in found if found.isdisjoint(lineage(path)[1:]))
            return dict.fromkeys(tops, (_GLOB, len(selector.replace("*", ""))))
        return {
            path: (_TYPE, -distance)
            for path, layer_type in self.types.items()
            for distance, base in reversed(list(enumerate(layer_type.__mro__)))
            if selector in (base, base.__name__)
        }

    def named_by(self, selectors: Iterable[Selector], argument: str) -> dict[str, Selector]:
        """For each layer that is named, the most specific selector; the later one on a tie."""
        found = []
        for selector in selectors:
            if not isinstance(selector, str | type):
                raise GraphqError(
                    f"{argument} holds a {type(selector).__name__}; name layers by path, such as "
                    "'encoder.fc1', by glob, or by class."
                )
            if not (matches := self.matches(selector)):
                raise GraphqError(self._no_match(selector, argument))
            found += [(rank, path, selector) for path, rank in matches.items()]
        return {path: selector for _, path, selector in sorted(found, key=lambda match: match[0])}

    def _no_match(self, selector: Selector, argument: str) -> str:
        names = {layer_type.__name__ for layer_type in self.types.values()}
        text = selector if isinstance(selector, str) else selector.__name__
        if isinstance(selector, str):
            names |= self.paths - {""}
        ending = sorted(name for name in names if name.endswith(f".{text}"))
        nearest = ending[:3] or difflib.get_close_matches(text, names, 1, 0)
        hint = f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
        return f"{argument} names {selector!r}, which matches no layer of the model.{hint}"


def layer_names(graphs: Iterable[Graph]) -> set[str]:
    nodes = (node for graph in graphs for node in graph.nodes)
    return {name for node in nodes for name in (node.layer, *node.origin.fused)}


def choose(
    layers: Layers, qconfig: QConfigs, skip: Selector | Collection[Selector], marks: Marks
) -> dict[str, Choice]:
    """The choice for every layer. ``skip`` beats ``qconfig``'s keys, which beat the marks."""
    mapping = _as_mapping(qconfig)
    named = layers.named_by(mapping, "qconfig")
    skipped = layers.named_by([skip] if isinstance(skip, str | type) else skip, "skip")
    root_selector = named.pop("", None)

    def nearest(table: Mapping[str, Any], path: str) -> str | None:
        return next((parent for parent in lineage(path) if parent in table), None)

    def choice(path: str) -> Choice:
        if (at := nearest(skipped, path)) is not None:
            return f"skip names {_text(skipped[at])}"
        selector = root_selector if (at := nearest(named, path)) is None else named[at]
        if selector is None:
            return "qconfig does not name it"
        if (config := mapping[selector]) is None:
            return f"qconfig maps {_text(selector)} to None"
        if at is not None or (at := nearest(marks, path)) is None:
            return config
        if (mark := marks[at]) is None:
            return "the model's own marks leave it in float"
        return config if qconfig else replace(config, **mark)

    return {path: choice(path) for path in layers.paths}


def _text(selector: Selector) -> str:
    return repr(selector) if isinstance(selector, str) else selector.__name__


def _as_mapping(qconfig: QConfigs) -> Mapping[Selector, QConfig | None]:
    mapping: Mapping[Any, Any] = (
        qconfig if isinstance(qconfig, Mapping) else {"": qconfig or QConfig()}
    )
    for value in mapping.values():
        if not isinstance(value, QConfig | None):
            raise GraphqError(
                "qconfig takes a graphq.QConfig(), or a mapping from layers to one or to None, "
                f"not {type(value).__module__}.{type(value).__name__}."
            )
    return mapping

"""The rule library, and all that a rule's author needs. docs/patterns.md is the tutorial."""

from graphq.ir import Node
from graphq.ir.ops import reshaped
from graphq.patterns.authoring import check, explain
from graphq.patterns.channels import per_channel, per_input_channel, per_output_channel
from graphq.patterns.examples import Example
from graphq.patterns.library import DEFAULT, PASSES
from graphq.patterns.loading import load_rules
from graphq.rewrite import (
    Match,
    Pattern,
    Rewritten,
    Rule,
    RuleSet,
    const,
    draw,
    elementwise,
    find,
    host,
    host_attrs,
    op,
    require,
    rewrite,
    rule,
    scalar,
    value,
)

__all__ = [
    "DEFAULT",
    "PASSES",
    "Example",
    "Match",
    "Node",
    "Pattern",
    "Rewritten",
    "Rule",
    "RuleSet",
    "check",
    "const",
    "draw",
    "elementwise",
    "explain",
    "find",
    "host",
    "host_attrs",
    "load_rules",
    "op",
    "per_channel",
    "per_input_channel",
    "per_output_channel",
    "require",
    "reshaped",
    "rewrite",
    "rule",
    "scalar",
    "value",
]

"""The built-in rules in their order, and the named passes."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

from graphq.patterns import (
    activations,
    arithmetic,
    attention,
    constants,
    identities,
    motion,
    norms,
    views,
    weights,
)
from graphq.rewrite import RuleSet

# Broadcasts are delayed before constants fold, so that a constant stays small.
_TIDYING = RuleSet(views.BROADCASTS, constants.RULES, identities.RULES, views.RULES)
_PARAMETERS = RuleSet(constants.RULES, weights.LINEARS)
SPELLINGS = RuleSet(_TIDYING, weights.LINEARS, weights.fold_bias)
"""After these, a layer is the same few ops whichever framework it came from."""

# Spelled-out ops are found before their factors are folded away into the neighbours.
DEFAULT = RuleSet(
    SPELLINGS,
    activations.RULES,
    norms.RULES,
    weights.fold_padding,
    weights.BATCH_NORMS,
    weights.SCALES,
    arithmetic.RULES,
    weights.fold_shifted_gate,
    weights.merge_pointwise_convolutions,
    attention.RULES,
    motion.RULES,
    attention.PROJECTIONS,
    weights.order_residual_add,
)
"""What ``fuse`` and ``quantize`` run."""

PASSES: Mapping[str, RuleSet] = MappingProxyType(
    {
        "drop_dead_ops": RuleSet(),
        "fold_constants": constants.RULES,
        "drop_identities": identities.RULES,
        "merge_reshapes": RuleSet(views.BROADCASTS, views.RULES, motion.delay_transpose),
        "find_activations": RuleSet(constants.RULES, activations.RULES),
        "find_norms": RuleSet(_TIDYING, norms.RULES),
        "find_attention": RuleSet(_TIDYING, arithmetic.RULES, attention.RULES),
        "merge_projections": RuleSet(_PARAMETERS, weights.fold_bias, attention.PROJECTIONS),
        "fold_padding": RuleSet(weights.fold_padding),
        "fold_batch_norm": RuleSet(_PARAMETERS, weights.BATCH_NORMS),
        "fold_scales": RuleSet(_PARAMETERS, weights.SCALES, arithmetic.RULES),
    }
)
"""Rule sets by name, each with the rules that it relies on. Every one also drops dead ops."""

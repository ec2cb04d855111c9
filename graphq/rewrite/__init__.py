"""The pattern language, the matcher and the driver. Users reach them as ``graphq.patterns``."""

from graphq.rewrite.driver import Rewritten, rewrite
from graphq.rewrite.finding import Drawing, Matches, draw, find
from graphq.rewrite.language import const, elementwise, host, host_attrs, op, scalar, value
from graphq.rewrite.matches import Match
from graphq.rewrite.pattern import Pattern
from graphq.rewrite.rules import Rule, RuleSet, require, rule

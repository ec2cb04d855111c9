import runpy
from pathlib import Path

from graphq.patterns import DEFAULT, PASSES

DOCS = Path(__file__).parents[2] / "docs"


def test_the_table_of_rules_is_current():
    page = runpy.run_path(str(DOCS / "rules.py"))["page"]()
    assert (DOCS / "rules.md").read_text("utf-8") == page, "run python docs/rules.py"


def test_every_rule_says_what_it_does_and_every_pass_is_part_of_the_default():
    assert all(rule.summary for rule in DEFAULT)
    assert all(rule in DEFAULT for rules in PASSES.values() for rule in rules)

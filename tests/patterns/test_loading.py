"""What may be passed as ``rules=``, and the helper for users' tests."""

import pytest

from graphq import GraphqError
from graphq.ir import ops
from graphq.patterns import DEFAULT, PASSES, RuleSet, check, load_rules, op, rule, value
from graphq.patterns.loading import chosen
from tests.support.graphs import arrays_for, batch_norm, given, graph_of, linear, op_names

SOURCE = """
from graphq.patterns import op, rule, value

@rule(op.exp(op.log(value.x)))
def cancel(x):
    "Undo é."
    return x

@rule(op.relu(op.relu(value.x)))
def once(x):
    return op.relu(x)
"""


@rule(op.absolute(op.neg(value.x)))
def ignore_sign(x):
    return op.absolute(x)


def names(rules):
    return [each.name for each in rules]


def test_rules_go_ahead_of_the_built_in_ones_and_a_rule_set_runs_as_it_is():
    assert names(chosen()) == names(DEFAULT)
    for extra in (ignore_sign, [ignore_sign], [RuleSet(ignore_sign)], iter([ignore_sign])):
        assert names(chosen(extra)) == ["ignore_sign", *names(DEFAULT)]
    assert names(chosen(PASSES["fold_padding"])) == ["fold_padding"]


def test_a_list_keeps_a_sets_checking_mode():
    rules = chosen([RuleSet(ignore_sign).checked()])
    assert [each.name for each in rules if rules.is_checked(each)] == ["ignore_sign"]


@pytest.mark.parametrize("options", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_a_file_gives_its_rules_in_order(tmp_path, options):
    (path := tmp_path / "my rules.py").write_text(SOURCE, **{"encoding": "utf-8", **options})
    assert names(load_rules(path)) == names(load_rules(str(path))) == ["cancel", "once"]
    assert load_rules(path)["cancel"].summary == "Undo é."


def test_a_file_may_choose_with_a_list(tmp_path):
    (path := tmp_path / "rules.py").write_text(SOURCE + "RULES = [once]", "utf-8")
    assert names(load_rules(path)) == ["once"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "no rules file"),
        ("x = 1", "has no rule"),
        ("def broken(:", "SyntaxError.*line 1"),
        (SOURCE.replace("op.log", "op.logg"), "line 4: graphq has no op 'logg'"),
    ],
)
def test_a_faulty_file_is_named(tmp_path, text, message):
    path = tmp_path / "mine.py"
    if text:
        path.write_text(text, "utf-8")
    with pytest.raises(GraphqError, match=message) as error:
        load_rules(path)
    assert "mine.py" in str(error.value)


def test_an_installed_package_offers_rules_by_name(tmp_path, monkeypatch):
    (tmp_path / "acme_rules.py").write_text(SOURCE + "ALL = cancel + once", "utf-8")
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    points = "[graphq.rules]\nacme = acme_rules:ALL\nstale = acme_rules:GONE\n"
    (info / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    assert names(chosen("acme"))[:2] == ["cancel", "once"]
    assert "cancel" not in chosen()
    with pytest.raises(GraphqError, match="Did you mean 'acme'"):
        chosen("acne")
    with pytest.raises(GraphqError, match=r"'stale'.*GONE"):
        chosen("stale")


def test_a_plain_function_is_not_a_rule():
    with pytest.raises(GraphqError, match="@rule"):
        chosen([lambda x: x])


def test_check_runs_a_rule_beside_the_built_in_ones():
    graph = graph_of(ops.absolute(-batch_norm(linear(given("n", 3)))))
    assert op_names(check(ignore_sign, graph, arrays_for(graph)).graph) == ["linear", "absolute"]


def test_check_fails_for_a_rule_that_is_wrong_or_never_applies():
    graph = graph_of(ops.absolute(ops.sin(given("n", 3)).named("wave")))
    wrong = rule(op.absolute(value.x), name="wrong")(lambda x: x)
    with pytest.raises(GraphqError, match="'wrong' changed the numbers"):
        check(wrong, graph, *arrays_for(graph))
    with pytest.raises(GraphqError, match=r"(?s)does not match.*'wave': the pattern wants neg"):
        check(ignore_sign, graph, arrays_for(graph))

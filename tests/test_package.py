import pytest

import graphq
from tests.support.processes import run_script


def test_importing_graphq_imports_none_of_its_stages():
    script = "import sys, graphq; print('graphq.ir' in sys.modules, 'numpy' in sys.modules)"
    assert run_script(script, prelude="") == "False False"


@pytest.mark.parametrize("first", ["", "graphq.report, graphq.export"])
def test_report_and_export_are_functions_whenever_their_packages_are_imported(first):
    script = f"""
        import graphq
        {first}
        import graphq.report.text, graphq.export.files
        from graphq import export, report
        print(*(type(x).__name__ for x in (report, export, graphq.report, graphq.export)))
    """
    assert run_script(script, prelude="") == "function function function function"


def test_every_public_name_is_there_and_no_other():
    for name in graphq.__all__:
        assert name in dir(graphq)
        assert getattr(graphq, name).__name__.rpartition(".")[2] == name
    assert not hasattr(graphq, "quantise")

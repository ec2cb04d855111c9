"""The check mends a wrong converter or rule, and so would hide it from that one's own test."""

import pytest

from graphq.pipeline import verification


@pytest.fixture(autouse=True)
def nothing_is_mended(request, monkeypatch):
    """Fails a test in which the check leaves anything out, unless it is marked ``mends``."""

    def failing(mend):
        def mend_and_fail(search, *args):
            mend(search, *args)  # a refusal hides nothing, and goes through
            pytest.fail(search.messages[-1])

        return mend_and_fail

    if not request.node.get_closest_marker("mends"):
        for name in ("retraced", "veto"):
            mend = getattr(verification._Search, name)
            monkeypatch.setattr(verification._Search, name, failing(mend))

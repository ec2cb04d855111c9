"""The runtimes that exports are tested on report their use, unless this comes first."""

import os
import sys

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its own stub


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Each model that is loaded would leave an entry in the user's."""
    os.environ.setdefault("GRAPHQ_CACHE_DIR", str(tmp_path_factory.getbasetemp().parent / "cache"))

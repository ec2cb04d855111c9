import os
import zlib

import pytest

from tests.support.kernels import TARGETS, Draft


@pytest.fixture(params=TARGETS)
def target(request):
    return TARGETS[request.param]


@pytest.fixture(params=range(int(os.environ.get("GRAPHQ_TEST_ROUNDS", "1"))))
def draft(request):
    """Seeded by the test's name, so that each target, case and round draws its own sizes."""
    return Draft(zlib.crc32(request.node.name.encode()))

import pytest
import torch

from tests.support.mending import nothing_is_mended  # noqa: F401


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)

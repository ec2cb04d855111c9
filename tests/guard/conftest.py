import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def warnings(caplog):
    """What the range guard has said so far."""
    caplog.set_level(logging.WARNING, "graphq")
    return lambda: [message for message in caplog.messages if "recalibrate" in message]

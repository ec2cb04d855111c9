"""Quantizing in one thread leaves the others as they were."""

import logging
import queue
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest
import torch
from torch import nn

import graphq
from graphq.isolation import quiet
from tests.support import paddle_models
from tests.support.processes import run_script
from tests.support.torch_models import Net, assert_near, conv_bn


def process_state():
    loggers = map(logging.getLogger, ("", "torch", "torch.export", "graphq"))
    levels = [(x.level, x.disabled, list(x.handlers)) for x in loggers]
    return levels, logging.root.manager.disable, logging.getLogRecordFactory(), sys.stderr


def test_threads_quantize_at_once_and_leave_logging_as_it_was():
    models = [Net(lambda m, x: m.bn(m.conv(x)).relu(), **conv_bn()) for _ in range(3)]
    x = torch.randn(4, 3, 8, 8)
    graphq.quantize(models[0], x)  # torch sets up its loggers as it imports its tracer
    before = process_state()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda model: graphq.quantize(model, x), models))
    assert process_state() == before
    for model, quantized in zip(models, results, strict=True):
        assert_near(model, quantized, x)


@pytest.mark.parametrize("framework", [torch, paddle], ids=["torch", "paddle"])
def test_another_thread_can_call_the_model_whenever_graphq_is_inside_it(framework):
    x, found, jobs = framework.ones([2, 8]), [], queue.SimpleQueue()

    def serve():
        try:
            found.append((model(x).tolist(), model.training))
        except Exception as error:
            found.append(error)

    def forward(m, x):
        if threading.current_thread() is threading.main_thread():
            jobs.put(job := jobs.get())  # a twin would have its own copy of a closure
            (thread := threading.Thread(target=job)).start()
            thread.join()
        return m.fc(x)

    if framework is torch:
        model = Net(forward, fc=nn.Linear(8, 4))
    else:
        model = paddle_models.Net(forward, fc=paddle.nn.Linear(8, 4))
    model.train()
    jobs.put(serve)
    expected = model(x).tolist(), True
    graphq.quantize(model, x)
    assert len(found) > 2
    assert found == [expected] * len(found)


def test_quiet_drops_the_noise_of_its_own_thread_alone(caplog):
    def noise(text):
        logging.getLogger("some.library").warning(text)
        warnings.warn(text, stacklevel=1)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with quiet():
            noise("inside")
            (thread := threading.Thread(target=noise, args=["beside"])).start()
            thread.join()
        noise("after")
    assert [str(each.message) for each in caught] == caplog.messages == ["beside", "after"]


def test_the_users_random_numbers_are_not_used_up():
    model = Net(lambda m, x: m.fc(x) + torch.randn(4), fc=nn.Linear(8, 4))
    x, state = torch.randn(2, 8), torch.get_rng_state()
    graphq.fuse(model, x)
    assert torch.equal(torch.get_rng_state(), state)


def test_importing_paddle_for_a_saved_program_leaves_the_root_logger(tmp_path):
    path = paddle_models.saved(paddle_models.small_cnn(), tmp_path / "net", [1, 3, 8, 8])
    script = f"""
        import logging
        graphq.fuse({str(path)!r}, None)
        print(logging.root.handlers, logging.root.level)
    """
    assert run_script(script) == "[] 30"

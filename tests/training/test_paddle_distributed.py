"""The file is also the script that each of the two processes runs."""

import sys

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, RowParallelLinear

import graphq
from tests.support.paddle_models import answers, randn, settle, sqnr
from tests.support.qat import two_processes


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    def environment(rank, ports):
        master, *addresses = (f"127.0.0.1:{port}" for port in ports)
        return {
            "PADDLE_DISTRI_BACKEND": "gloo",
            "PADDLE_MASTER": master,
            "PADDLE_TRAINERS_NUM": "2",
            "PADDLE_TRAINER_ENDPOINTS": ",".join(addresses),
            "PADDLE_TRAINER_ID": str(rank),
            "PADDLE_CURRENT_ENDPOINT": addresses[rank],
        }

    return two_processes(__file__, tmp_path_factory.mktemp("ranks"), environment)


def test_two_processes_end_with_the_same_scales_and_the_same_models(ranks):
    np.testing.assert_equal(*ranks)
    assert ranks[0]["0.qat_input_range"][1].min() > 5  # only the second process has such values
    assert ranks[0]["2.qat_weight_log_scale"].any()


@pytest.mark.parametrize("form", ["gathered", "split"])
def test_the_parallel_linears_train_and_convert_like_ordinary_ones(ranks, form):
    ordinary, parallel, converted = ranks[0][form]
    assert sqnr(parallel, ordinary) > 60
    assert sqnr(converted, ordinary) > 60
    assert sqnr(ranks[0]["untrained"], ordinary) < 20
    assert ranks[0][f"{form} in int8"] == 1


def train(model, x):
    optimizer = paddle.optimizer.SGD(2e-2, parameters=model.parameters())
    model.train()
    for _ in range(3):
        (model(paddle.to_tensor(x)) / x.std() - 1).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    model.eval()
    return model


def data_parallel(rank):
    model = nn.Sequential(nn.Conv2D(3, 4, 3), nn.ReLU(), nn.Conv2D(4, 2, 1))
    example = randn(2, 3, 6, 6)
    prepared = graphq.prepare_qat(model, example, learn_scales=True)
    parallel = train(paddle.DataParallel(prepared), randn(4, 3, 6, 6, seed=rank) * (1 + 4 * rank))
    state = {name: value.numpy() for name, value in prepared.state_dict().items()}
    return state | {"result": answers(graphq.convert(parallel), example)}


def model_parallel(rank):
    def build(first, second):
        return nn.Sequential(nn.Linear(6, 6), first, nn.ReLU(), second)

    x, ordinary = randn(16, 6), settle(build(nn.Linear(6, 8), nn.Linear(8, 4)))
    results = {"untrained": answers(ordinary, x)[0]}
    for form, weights in [("gathered", "channel"), ("split", "tensor")]:
        model = build(
            ColumnParallelLinear(6, 8, has_bias=True, gather_output=form == "gathered"),
            RowParallelLinear(8, 4, input_is_parallel=form == "split"),
        )
        for part, whole in zip(model.parameters(), ordinary.parameters(), strict=True):
            axis = getattr(part, "split_axis", None)
            part.set_value(whole if axis is None else np.split(whole.numpy(), 2, axis)[rank])
        qconfig = {
            "": graphq.QConfig(weight_granularity=weights),
            "3": graphq.QConfig.portable(weight_granularity=weights),
        }
        trained = [train(graphq.prepare_qat(m, x, qconfig=qconfig), x) for m in (ordinary, model)]
        converted = graphq.convert(trained[1])
        results[form] = [answers(each, x)[0] for each in (*trained, converted)]
        results[f"{form} in int8"] = graphq.report(converted).int8_fraction
    return results


def work(rank):
    paddle.distributed.init_parallel_env()
    results = data_parallel(rank)
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 2, "pp_degree": 1}
    fleet.init(is_collective=True, strategy=strategy)
    np.savez(str(rank), **results, **model_parallel(rank))


if __name__ == "__main__":
    work(int(sys.argv[1]))

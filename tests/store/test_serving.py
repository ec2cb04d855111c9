import gc
import multiprocessing
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphq
from tests.store.samples import CASES, inputs_for, model_of

CNN = CASES["cnn"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("serving") / "m.graphq"
    graphq.save(model_of(CNN), path)
    return path


@pytest.fixture(scope="module")
def model(path):
    return graphq.load(path)


@pytest.fixture
def two_threads():
    graphq.set_num_threads(2)
    yield
    graphq.set_num_threads(1)


@pytest.mark.usefixtures("two_threads")
def test_threads_that_share_a_model_each_get_their_own_answer(model):
    inputs = [inputs_for(CNN, i, n=1 + i % 3, h=4 + i, w=30 - i)[0] for i in range(12)]
    wanted = [model(x) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        got = list(pool.map(model, inputs * 40))
    np.testing.assert_equal(got, wanted * 40)


def test_a_result_is_not_changed_by_later_calls(model):
    first = model(*inputs_for(CNN, 1))
    kept = first.copy()
    model(*inputs_for(CNN, 2))
    np.testing.assert_array_equal(first, kept)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_model_that_has_run_works_after_fork(model):
    (x,) = inputs_for(CNN, h=64, w=64)
    wanted, context = model(x), multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(model(x)), daemon=True)
    child.start()
    assert ours.poll(60)
    np.testing.assert_array_equal(ours.recv(), wanted)
    np.testing.assert_array_equal(model(x), wanted)
    child.join()


def test_a_model_travels_to_a_spawned_process(model):
    (x,) = inputs_for(CNN)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(model, (x,)).get(120), model(x))


def test_dropping_a_model_frees_its_weights_and_its_program(path):
    model = graphq.load(path)
    model(*inputs_for(CNN))
    graphq.report(model)
    weights = [node.value for node in model._compiled.graph.nodes if node.is_const]
    held = [weakref.ref(x) for x in (model._compiled.program, *weights)]
    del model, weights
    gc.collect()
    assert not any(ref() is not None for ref in held)


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


LAYOUTS = {
    "strided": lambda x: x.repeat(2, 3)[..., ::2],
    "reversed": lambda x: x[:, ::-1].copy()[:, ::-1],
    "channels last": lambda x: x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2),
    "column major": np.asfortranarray,
    "float64": lambda x: x.astype(np.float64),
    "read only": read_only,
    "unaligned": unaligned,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_inputs_layout_does_not_change_the_answer(layout, model):
    (x,) = inputs_for(CNN)
    odd = LAYOUTS[layout](x)
    np.testing.assert_array_equal(model(odd), model(x), strict=True)
    np.testing.assert_array_equal(odd, x)


def test_an_empty_batch_gives_an_empty_result(model):
    assert model(*inputs_for(CNN, n=0)).shape == (0, 4)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_huge_value_is_clipped_like_any_value_out_of_range(sign, model):
    (x,), (y,) = inputs_for(CNN), inputs_for(CNN)
    x[0, 1, 2, 3], y[0, 1, 2, 3] = sign * 3e38, sign * 1000
    np.testing.assert_array_equal(model(x), model(y))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_is_an_error_and_the_next_call_is_sound(model, value):
    (x,), (y,) = inputs_for(CNN), inputs_for(CNN)
    wanted = model(x)
    y[0, 1, 2, 3] = value
    with pytest.raises(graphq.GraphqError, match="NaN"):
        model(y)
    np.testing.assert_array_equal(model(x), wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[0], "rank 3"),
        (lambda x: x[:, :2], "axis 1 must be 3"),
        (lambda x: x.astype(np.uint8), "dtype uint8"),
        (lambda x: x.astype(np.complex64), "dtype complex64"),
        (lambda x: x[:, :, :0], "smaller than the window"),
        (lambda x: x.tolist(), "is a list"),
    ],
)
def test_an_input_that_cannot_be_run_is_named(change, message, model):
    with pytest.raises(graphq.GraphqError, match=message):
        model(change(inputs_for(CNN)[0]))


def test_another_byte_order_is_converted(model):
    (x,) = inputs_for(CNN)
    np.testing.assert_array_equal(model(x.astype(">f4")), model(x))


@pytest.mark.parametrize("token", [-1, 10, 2**40])
def test_a_token_outside_the_vocabulary_is_an_error(token):
    ids, mask = inputs_for(CASES["transformer"])
    ids[1, 2] = token
    with pytest.raises(graphq.GraphqError, match="out of range"):
        model_of(CASES["transformer"])(ids, mask)

"""Damages .graphq files, repairs their checksums, then loads and runs each in a capped process.

python -m tests.store.fuzz COUNT [FIRST_SEED]
"""

import collections
import contextlib
import copy
import functools
import json
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from random import Random

import numpy as np

import graphq
from graphq.ir import OPS, Graph, Node
from graphq.ir.size import evaluate, symbols
from graphq.model import Compiled
from graphq.signature import flat_signature
from graphq.store import container
from graphq.store.states import state_of
from tests.store.samples import CASES, NOTES

SECONDS, MEMORY = 20, 3 << 30
LARGEST_INPUT = 1 << 20
ODD = [
    *(0, 1, -1, 2, 3, 7, 64, 1000, 65536, 2**31 - 1, 2**31, -(2**31), 2**62, 2**63, 10**30),
    *(0.0, 0.5, -1.5, 1e-45, 1e38, 1e308, "inf", "-inf", "nan", True, False, None),
    *("", "\0", "\ud800", '"; ret void', "t0", "t1", "n", "min", "floordiv", "sum", "symbol"),
    *("bool", "int8", "uint8", "int32", "int64", "float16", "float32", "float64", "complex64"),
    *([], {}, [0], [[]], [1] * 17, {"size": 0}, {"size": 1}, {"size": 99}, {"tensor": 0}),
]


@functools.cache
def original(name):
    graph = CASES[name]
    signature = flat_signature(graph)
    document = Compiled(graph, signature, NOTES if name == "cnn" else None)
    return container.read(state_of(document))


def places(value):
    """Every (container, key) in a JSON value."""
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    return [place for key in keys for place in ((value, key), *places(value[key]))]


def change_number(rng, model, tensors):
    if numbers := [(at, key) for at, key in places(model) if type(at[key]) is int]:
        at, key = rng.choice(numbers)
        at[key] = rng.choice([at[key] + 1, at[key] - 1, at[key] * 2, rng.choice(ODD[:12])])


def change_attribute(rng, model, tensors):
    attrs = [at[key] for at, key in places(model) if key == "attrs"]
    rng.choice([change_number, change_number, replace_value])(rng, attrs, tensors)


def replace_value(rng, model, tensors):
    if everywhere := places(model):
        at, key = rng.choice(everywhere)
        other, its_key = rng.choice(everywhere)
        at[key] = copy.deepcopy(rng.choice([rng.choice(ODD), other[its_key]]))


def remove_or_repeat(rng, model, tensors):
    at, key = rng.choice(places(model))
    if isinstance(at, list) and rng.random() < 0.5:
        at.insert(key, copy.deepcopy(at[key]))
    else:
        del at[key]


def swap_op(rng, model, tensors):
    if nodes := [at for at, key in places(model) if key == "op"]:
        node = rng.choice(nodes)
        defaults = sorted(node["attrs"]) if isinstance(node.get("attrs"), dict) else []
        alike = [name for name, op in OPS.items() if sorted(op.defaults) == defaults]
        node["op"] = rng.choice(alike or list(OPS))


def rewire(rng, model, tensors):
    lists = [at[key] for at, key in places(model) if key in ("inputs", "outputs")]
    if lists := [links for links in lists if links and type(links) is list]:
        links = rng.choice(lists)
        highest = max([x for x in links if type(x) is int and 0 < x < 99], default=1)
        links[rng.randrange(len(links))] = rng.randrange(highest + 1)


def change_tensor(rng, model, tensors):
    if not tensors:
        return
    name = rng.choice(sorted(tensors))
    array = tensors[name]
    noise = np.frombuffer(rng.randbytes(array.nbytes), array.dtype).reshape(array.shape)
    with np.errstate(all="ignore"):
        extreme = np.full(array.shape, rng.choice([0, -1, 1e30, np.inf, np.nan])).astype(
            array.dtype
        )
        retyped = array.astype(rng.choice(["?", "i1", "u1", "i4", "i8", "u8", "f2", "f4", "f8"]))
    shorter = np.atleast_1d(array)[: rng.randrange(3)]
    tensors[name] = rng.choice([noise, extreme, retyped, shorter, array.T, array[None]])


DAMAGE = [
    *(change_number, change_attribute, change_attribute, replace_value, remove_or_repeat),
    *(swap_op, rewire, change_tensor, change_tensor),
]


def damaged(seed):
    rng = Random(seed)
    text, tensors = original(rng.choice([rng.choice(list(CASES)), "cnn", "transformer"]))
    model, tensors = json.loads(text), dict(tensors)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        rng.choice(DAMAGE)(rng, model, tensors)
    data = bytearray(b"".join(container.pieces(json.dumps(model), tensors)))
    if rng.random() < 0.05:
        # The table of tensors is read before the checksum can be.
        end = 8 + int.from_bytes(data[:8], "little")
        at = rng.choice([rng.randrange(8), rng.randrange(max(end - 200, 0), end)])
        data[at : at + rng.choice([0, 1, 1, len(data)])] = rng.choice([b"", b"9", b"-", b"\xff"])
    return bytes(data)


def inputs(graph: Graph, rng):
    sizes = {name for node in graph.inputs for size in node.shape for name in symbols(size)}
    known = {name: rng.choice([1, 2, 5, 8, 9]) for name in sorted(sizes)}

    def array(node: Node):
        shape = [min(max(evaluate(size, known), 0), LARGEST_INPUT) for size in node.shape]
        if np.prod(shape, dtype=object) > LARGEST_INPUT:
            shape = [1] * len(shape)
        return np.random.default_rng(0).uniform(0, 5, shape).astype(node.dtype)

    return [array(node) for node in graph.inputs]


@contextlib.contextmanager
def interrupted_if_endless(graph):
    """A damaged loop may be valid and never end. Then a signal must end it."""

    def interrupt(*_):
        raise graphq.GraphqError("It has not ended.")

    if any(node.op.name == "loop" for node in graph.nodes):
        signal.signal(signal.SIGVTALRM, interrupt)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.5)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def outcome(seed, folder):
    path = Path(folder, "damaged.graphq")
    path.write_bytes(damaged(seed))
    stage = "refused at load"
    try:
        model = graphq.load(path)
        stage = "refused at run"
        with interrupted_if_endless(model._compiled.graph):
            model(*inputs(model._compiled.graph, Random(seed)))
    except graphq.GraphqError:
        return stage
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return f"FAULT {error!r:.200} at {Path(frame.filename).name}:{frame.lineno}"
    return "ran"


def work(first, stop):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    graphq.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, stop):
            signal.setitimer(signal.ITIMER_PROF, SECONDS)  # with no handler, this ends the process
            print(outcome(seed, folder), flush=True)


def fuzz(count, first=0):
    """The seeds that led to each outcome. A worker that dies is replaced."""
    seeds, seed, stop = collections.defaultdict(list), first, first + count
    while seed < stop:
        last = min(seed + 1000, stop)
        code = f"from tests.store.fuzz import work; work({seed}, {last})"
        root = Path(__file__).parents[2]
        done = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, cwd=root)
        lines = done.stdout.decode().splitlines()
        if done.returncode:
            lines.append(f"FAULT exit status {done.returncode}")
        for line in lines:
            seeds[line].append(seed)
            seed += 1
    return dict(seeds)


if __name__ == "__main__":
    results = fuzz(*map(int, sys.argv[1:]))
    for result, seeds in sorted(results.items()):
        print(f"{len(seeds):6}  {result}", seeds[:5] if result.startswith("FAULT") else "")
    sys.exit(any(result.startswith("FAULT") for result in results))

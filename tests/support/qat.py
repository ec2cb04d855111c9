"""What the training tests of both frameworks share."""

import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

import graphq
from graphq.ir import encodings, ops

_ROOT = Path(__file__).parents[2]


def precisions(model):
    return {layer.name: layer.precision for layer in graphq.report(model).layers}


def widths(model):
    """The pairs of activation and weight bits that its layers have."""
    layers = (node for node in model._compiled.graph.nodes if node.op in ops.WEIGHT_OPS)
    return {tuple(each.bits for each in encodings(node)) for node in layers}


def placement(model):
    """Every op of a quantized model, with which of its operands come from 8 bits."""
    return [
        (node.op.name, [x.op is ops.dequantize for x in node.inputs])
        for node in model._compiled.graph.nodes
        if not node.is_const and node.op is not ops.dequantize
    ]


def weight_scales(model):
    graph = model._compiled.graph
    return [node.inputs[1].inputs[1].value for node in graph.nodes if node.op in ops.WEIGHT_OPS]


def two_processes(script, folder, environment=lambda rank, ports: {}):
    """Runs ``script`` as ranks 0 and 1 on the loopback interface, and loads what each saved."""
    with socket.socket() as a, socket.socket() as b, socket.socket() as c:
        for each in (a, b, c):
            each.bind(("127.0.0.1", 0))
        ports = [each.getsockname()[1] for each in (a, b, c)]
    common = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(_ROOT)}
    processes = [
        subprocess.Popen(
            [sys.executable, script, str(rank)],
            cwd=folder,
            env=os.environ | common | environment(rank, ports),
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(400) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [dict(np.load(folder / f"{rank}.npz")) for rank in range(2)]


def assert_wins_back_half(example):
    scores = runpy.run_path(_ROOT / "examples" / example)["main"]()
    lost = scores["float"] - scores["quantize"]
    assert lost > 0.05, scores
    assert scores["prepare_qat"] - scores["quantize"] > lost / 2, scores

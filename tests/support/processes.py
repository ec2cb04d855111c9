"""Running a script in a process of its own, for what would crash or hang the test's."""

import os
import subprocess
import sys
import textwrap

_PRELUDE = """
import numpy as np
import graphq
from graphq.ir import FLOAT, Graph, TensorType, ops, symbol
from graphq.lowering import Program

def linear(width=64, factor=1.0, depth=1):
    '''Gives ``(factor * width) ** depth`` everywhere for rows of ones.'''
    x = y = ops.input_(name="x", type=TensorType(FLOAT, (symbol("rows"), width)))
    weight = np.full((width, width), factor, np.float32)
    for _ in range(depth):
        y = ops.linear(y, weight, np.zeros(width, np.float32))
    return Graph((x,), (y,))

def ones(rows, width=64):
    return [np.ones((rows, width), np.float32)]
"""


def run_script(script, *, prelude=_PRELUDE, before="", after="", **environment):
    """What the script printed. glibc fills freed memory, so that a use after free shows.

    ``before`` and ``after`` are code to run around the prelude.
    """
    done = subprocess.run(
        [sys.executable, "-c", before + prelude + after + textwrap.dedent(script)],
        env={**os.environ, "MALLOC_PERTURB_": "165", **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.strip()

import operator
import random

import pytest

from graphq import GraphqError
from graphq.ir.size import Guard, evaluate, larger, smaller, symbol, symbols

H, W = symbol("h"), symbol("w")


def test_a_stack_of_strided_layers_stays_one_division():
    size = H
    for _ in range(5):
        size = (size + 2 - 3) // 2 + 1
    assert size == (H + 31) // 32


def test_exact_division_cancels_polynomials():
    assert (H + 1) * (W + 2) * 12 // ((W + 2) * 4) == 3 * H + 3


def test_symbols_are_found_inside_divisions():
    assert symbols(smaller(H // 2, W) + 1) == {"h", "w"}


def test_a_failed_guard_gives_its_reason_and_values():
    with pytest.raises(GraphqError, match=r"must be even.*1 and 0"):
        Guard(H % 2, "==", 0, "The height must be even").check({"h": 7})


@pytest.mark.parametrize("seed", range(20))
def test_simplification_never_changes_a_value(seed):
    rng = random.Random(seed)
    known = {"h": rng.randrange(60), "w": rng.randrange(60)}
    pool = [(H, known["h"]), (W, known["w"]), *((n, n) for n in (-3, 1, 2, 4, 7))]
    plain = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)
    functions = [*((f, f) for f in plain), (smaller, min), (larger, max)]
    for _ in range(60):
        (a, x), (b, y) = rng.choices(pool, k=2)
        symbolic, concrete = rng.choice(functions)
        if y != 0 and len(f"{a}{b}") < 200:
            pool.append((symbolic(a, b), concrete(x, y)))
            assert evaluate(pool[-1][0], dict(known)) == pool[-1][1]

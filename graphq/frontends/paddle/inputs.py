"""The call and the arrays that a user's example stands for."""

from functools import partial

from graphq.frontends.eager import example_of
from graphq.frontends.paddle.eager import PADDLE

example_call = partial(example_of, PADDLE)

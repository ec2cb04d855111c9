"""``while`` and ``if`` as loops and branches, and the tensor arrays that a loop appends to.

An array's ops are read beside the way that ``Reader`` leaves them to Paddle, and not in its place.
So where one of them cannot be read, a host op still has them all.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from graphq.frontends.converting.claims import MISREAD, require
from graphq.frontends.converting.indexing import taken
from graphq.frontends.converting.values import scalar, sizes
from graphq.frontends.converting.views import permuted, view
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.converters import Operand
from graphq.frontends.paddle.host import PaddleCall
from graphq.frontends.paddle.tracing.names import layer_of
from graphq.frontends.paddle.tracing.reader import Reader
from graphq.frontends.spellings import typed
from graphq.ir import BOOL, Node, ops
from graphq.ir.flow import Pass, branch_results, loop_results
from graphq.ir.size import product
from graphq.lowering.plan.fixed import FixedValues


class _Effects(NamedTuple):
    """What a block yields, the outer tensors that it overwrites, and what it adds to arrays."""

    yielded: list[Node]
    changed: dict[int, Node]
    appended: dict[int, tuple[Node, ...]]


class BlockReader(Reader):
    """An array is held as runs of its tensors, each stacked along a first axis.

    ``paths`` has the layer of each parameter whose name does not tell it.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._arrays: dict[int, tuple[Node, ...]] = {}
        self._consulted: set[int] = set()
        self._selected: dict[int, Node] = {}
        self._fixed = FixedValues()
        self.paths: Mapping[str, str] = {}

    def forget(self) -> None:
        super().forget()
        self._arrays, self._selected = {}, {}

    def _converted(self, op: Any, layer: str) -> list[Operand]:
        name = pir.short_name(op)
        if (read := _READERS.get(name)) is None:
            return super()._converted(op, layer)
        if self.hosted(name, layer):
            return []
        try:
            results: list[Operand] = read(self, op, layer)
        except MISREAD:
            return []
        if not all(x.is_dense_tensor_type() for x in (*pir.reads(op), *op.results())):
            self._pending.append(op)
        return results or [None]

    def _hosted(self, op: Any, layer: str) -> list[Operand]:
        keys = [self._key(x) for x in pir.reads(op)]
        require(not self.nesting.depth or all(key in self._values for key in keys))
        for key in keys:
            self._arrays.pop(key, None)
        return super()._hosted(op, layer)

    def host_results(self, call: PaddleCall, operands: Sequence[Node], *rest: Any) -> list[Node]:
        return super().host_results(call, self.nesting.pinned(operands), *rest)

    # Blocks

    def _read_block(self, block: Any, given: Mapping[int, Any], layer: str) -> _Effects:
        outer = self._values, self._arrays, self._pending, self._consulted
        self._values, self._arrays = (before := {**outer[0], **given}).copy(), dict(outer[1])
        self._pending, self._consulted = [], set()
        self._made.update(x for x in given.values() if isinstance(x, Node))
        try:
            *members, last = block.ops
            require(last.name() == "cf.yield")
            for op in members:
                self.read(op, self._layer_of(op) or layer)
            yielded = [self.node(x) for x in last.operands_source() if x.is_dense_tensor_type()]
            changed = {k: self._values[k] for k in outer[0] if self._values[k] is not before[k]}
            added = {k: self._arrays[k][len(runs) :] for k, runs in outer[1].items()}
            appended = {key: runs for key, runs in added.items() if runs}
            require(self._consulted.isdisjoint(appended))
            return _Effects(yielded, changed, appended)  # type: ignore[arg-type]
        finally:
            outer[3].update(self._consulted)
            self._values, self._arrays, self._pending, self._consulted = outer

    def _layer_of(self, op: Any) -> str:
        operands = (self._values.get(self._key(x)) for x in op.operands_source() if pir.is_given(x))
        names = (name for x in operands if isinstance(x, Node) for name in x.origin.parameters)
        return next((self.paths[name] for name in names if name in self.paths), layer_of(op))

    def _if(self, op: Any, layer: str) -> list[Operand]:
        require(all(x.is_dense_tensor_type() for x in op.results()))
        condition, depth = self._truth(self.node(op.operand_source(0))), self.nesting.depth
        outer = {key: self._values.get(key) for key in map(self._key, pir.reads(op))}
        data = {
            k: x for k, x in outer.items() if isinstance(x, Node) and not self._fixed.is_fixed(x)
        }
        ways = []
        for block in op.blocks():
            with self.nesting.body():
                given = {key: self.nesting.captured(x) for key, x in data.items()}
                ways.append(
                    self._read_block(block, given, layer) if block.ops else _Effects([], {}, {})
                )
        require(not any(way.appended for way in ways))
        keys = list(ways[0].changed | ways[1].changed)
        yes, no = ([*way.yielded, *(way.changed.get(k, outer[k]) for k in keys)] for way in ways)
        no = list(map(_ranked_like, no, yes))  # type: ignore[arg-type]
        results = branch_results(condition, yes, no, depth, self.nesting.fresh, layer)  # type: ignore[arg-type]
        self._overwrite(keys, results[op.num_results() :])
        return list(results[: op.num_results()])

    def _select_input(self, op: Any, layer: str) -> list[Operand]:
        """A legacy ``if`` is a block for each way, and then this op for each result."""
        mask = op.operand_source(0)
        if op.result(0).hash() not in self._selected:
            users = (x for x in mask.all_used_ops() if x.name() == op.name())
            ready = [x for x in users if self._operands(x) is not None and x.num_operands() == 3]
            no, yes = ([self._if_run(x.operand_source(at)) for x in ready] for at in (1, 2))
            condition, nesting = self._truth(self.node(mask)), self.nesting
            no = list(map(_ranked_like, no, yes))
            results = branch_results(condition, yes, no, nesting.depth, nesting.fresh, layer)
            self._selected |= {x.result(0).hash(): y for x, y in zip(ready, results, strict=True)}
        return [self._selected.pop(op.result(0).hash())]

    def _if_run(self, value: Any) -> Node:
        """The result of a block that has no other way, given that it runs."""
        x, maker = self.node(value), value.get_defining_op()
        is_lone = maker is not None and maker.attrs().get("fake_false_branch")
        if is_lone and x.op is ops.item and x.inputs[0].op is ops.branch:
            return x.inputs[0].inputs[1 + int(x.attrs["index"])]
        return x

    def _while(self, op: Any, layer: str) -> list[Operand]:
        (first, *starts), [block] = op.operands_source(), op.blocks()
        tensors, last = [x.is_dense_tensor_type() for x in starts], block.ops[-1]
        for start, inside, result in zip(starts, block.args(), op.results(), strict=True):
            if not start.is_dense_tensor_type():
                self._aliases |= dict.fromkeys([inside.hash(), result.hash()], self._key(start))
        keys = [x.hash() for x in itertools.compress(block.args(), tensors)]
        initial = list(map(self.node, itertools.compress(starts, tensors)))
        seen: list[_Effects] = []

        def one_pass(hidden: Sequence[int], state: list[Node]) -> Pass:
            given = dict(zip([*keys, *hidden], state, strict=True))
            with self.nesting.body():
                seen.append(effects := self._read_block(block, given, layer))
            again, *following = (
                *effects.yielded,
                *(effects.changed.get(k, given[k]) for k in hidden),
            )
            stacked = map(_joined, effects.appended.values())
            return Pass(self._truth(again), list(map(_ranked_like, following, state)), [*stacked])

        def results_with(hidden: Sequence[int]) -> list[Node]:
            state: list[Any] = [*initial, *(self._values[key] for key in hidden)]
            condition, passing = self._truth(self.node(first)), functools.partial(one_pass, hidden)
            return loop_results(
                condition, state, passing, self.nesting.depth, self.nesting.fresh, layer
            )

        results = results_with(())
        if hidden := list(seen[-1].changed):
            results = results_with(hidden)
        for start, given in zip(starts, last.operands_source()[1:], strict=True):
            require(start.is_dense_tensor_type() or self._key(start) == self._key(given))
        found = iter(results)
        own: list[Operand] = [next(found) if is_tensor else None for is_tensor in tensors]
        self._overwrite(hidden, found)
        for (key, runs), stack in zip(seen[-1].appended.items(), found, strict=True):
            if stack.shape[1:] == _joined(runs).shape:
                self._arrays[key] += (view(stack, (product(stack.shape[:2]), *stack.shape[2:])),)
            else:  # its tensors may differ in size
                del self._arrays[key]
        self._made.update(results)
        return own

    def _overwrite(self, keys: Sequence[int], nodes: Iterable[Node]) -> None:
        self._values.update(new := dict(zip(keys, nodes, strict=False)))
        self._made.update(new.values())

    def _truth(self, x: Node) -> Node:
        return typed(view(x, ()), BOOL)

    # Arrays

    def _create_array(self, op: Any, layer: str) -> list[Operand]:
        self._arrays[self._key(op.result(0))] = ()
        return []

    def _array_length(self, op: Any, layer: str) -> list[Operand]:
        key = self._key(op.operand_source(0))
        if any(user.name() != "pd_op.array_write_" for user in op.result(0).all_used_ops()):
            self._consulted.add(key)
        return [view(scalar(sum(run.shape[0] for run in self._arrays[key])), op.result(0).shape)]

    def _array_write(self, op: Any, layer: str) -> list[Operand]:
        """Only at the end. In a body, only the array's own length is known to be that."""
        array, x, index = op.operands_source()
        runs, maker = self._arrays[key := self._key(array)], index.get_defining_op()
        require(sizes(self.node(index)) == (sum(run.shape[0] for run in runs),))
        if self.nesting.depth:
            require(
                maker.name() == "pd_op.array_length" and self._key(maker.operand_source(0)) == key
            )
        self._arrays[key] = (*runs, view(self.node(x), (1, *self.node(x).shape)))
        return []

    def _whole_array(self, op: Any) -> Node:
        self._consulted.add(key := self._key(op.operand_source(0)))
        require(len({run.shape[1:] for run in self._arrays[key]}) == 1)
        return _joined(self._arrays[key])

    def _array_read(self, op: Any, layer: str) -> list[Operand]:
        return [taken(self._whole_array(op), view(self.node(op.operand_source(1)), ()), 0)]

    def _array_to_tensor(self, op: Any, layer: str) -> list[Operand]:
        require(op.result(1).use_empty())
        x, is_stacked = self._whole_array(op), op.attrs()["use_stack"]
        axis = op.attrs()["axis"] % (x.rank if is_stacked else x.rank - 1)
        x = permuted(x, [*range(1, axis + 1), 0, *range(axis + 1, x.rank)])
        merged = (*x.shape[:axis], product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
        return [x if is_stacked else view(x, merged)]


_READERS = {
    "if": BlockReader._if,
    "select_input": BlockReader._select_input,
    "while": BlockReader._while,
    "create_array": BlockReader._create_array,
    "array_length": BlockReader._array_length,
    "array_write": BlockReader._array_write,
    "array_read": BlockReader._array_read,
    "array_to_tensor": BlockReader._array_to_tensor,
}


def _joined(runs: Sequence[Node]) -> Node:
    return ops.concat(*runs, axis=0) if runs[1:] else runs[0]


def _ranked_like(x: Node, other: Node) -> Node:
    """Paddle takes a scalar and a vector of one for the same."""
    return view(x, other.shape) if {x.shape, other.shape} == {(), (1,)} else x

"""``If`` and ``Loop`` as branches and loops. One that cannot be read is a host op, body and all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnx import GraphProto, NodeProto

from graphq.errors import GraphqError
from graphq.frontends.converting.claims import require
from graphq.frontends.converting.views import view
from graphq.frontends.onnx import protos
from graphq.frontends.onnx.tracing.appending import with_stacks
from graphq.frontends.onnx.tracing.reader import Held, Reader, Value
from graphq.ir import BOOL, INT64, Node, const, ops
from graphq.ir.flow import Pass, branch_results, loop_results


class BlockReader(Reader):
    def _converted(
        self, node: NodeProto, reads: Mapping[str, Value], layer: str
    ) -> Sequence[Value | None]:
        if (read := {"If": self._if, "Loop": self._loop}.get(protos.op_name(node))) is None:
            return super()._converted(node, reads, layer)
        require(not self.hosted(node.op_type, layer))
        if stacks := self._stacks(node, reads):
            loop = with_stacks(node, stacks)
            found = dict(zip(loop.output, self._converted(loop, reads, layer), strict=True))
            found |= {name: Held(node, reads, _tensor(found[name])) for name in stacks}
            return [found[name] for name in node.output]
        operands = [_tensor(reads[name]) if name else None for name in node.input]
        results = read(reads, layer, *operands, **protos.attributes(node))  # type: ignore[operator]
        require(len(results) == len(node.output))
        return list(results)

    def _stacks(self, node: NodeProto, reads: Mapping[str, Value]) -> list[str]:
        """A loop's sequences that start empty, and are only stacked once it has ended."""
        state = zip(map(reads.get, node.input[2:]), node.output, strict=False)
        empty = (name for first, name in state if isinstance(first, Held) and first.known == [])
        return [name for name in empty if self._users[name] == {"stacked"}]

    def _tensors(
        self, body: GraphProto, inputs: Sequence[Node], outer: Mapping[str, Value]
    ) -> list[Node]:
        given = {value.name: x for value, x in zip(body.input, inputs, strict=True)}
        return list(map(_tensor, self.read_graph(body, given, dict(outer))))

    def _if(
        self,
        reads: Mapping[str, Value],
        layer: str,
        condition: Node,
        *,
        then_branch: GraphProto,
        else_branch: GraphProto,
    ) -> list[Node]:
        condition = view(condition, ())

        def way(body: GraphProto) -> list[Node]:
            with self.nesting.body():
                outer = {name: self._captured(value) for name, value in reads.items()}
                return self._tensors(body, (), outer)

        if condition.is_const:
            return self._tensors(then_branch if condition.value else else_branch, (), reads)
        try:
            ways, nesting = (way(then_branch), way(else_branch)), self.nesting
            return branch_results(condition, *ways, nesting.depth, nesting.fresh, layer)
        except GraphqError:  # as where one way squeezes an axis, and the other does not
            return self._tensors(
                then_branch if self.facts.decide(condition) else else_branch, (), reads
            )

    def _captured(self, value: Value) -> Node:
        if self.folder.fixed.is_fixed(x := _tensor(value)):
            return x
        self._made.add(x := self.nesting.captured(x))
        return x

    def _loop(
        self,
        reads: Mapping[str, Value],
        layer: str,
        most: Node | None,
        condition: Node | None = None,
        *initial: Node,
        body: GraphProto,
    ) -> list[Node]:
        require(most or condition)

        def goes_on(count: Node, wanted: Node) -> Node:
            wanted = view(wanted, ())
            return ops.logical_and(wanted, ops.less(count, view(most, ()))) if most else wanted

        def one_pass(state: list[Node]) -> Pass:
            count, *carried = state
            ranks = (len(value.type.tensor_type.shape.dim) for value in body.input)
            first = [view(x, (1,) * rank) for x, rank in zip((count, true), ranks, strict=False)]
            with self.nesting.body():
                again, *results = self._tensors(body, [*first, *carried], reads)
            # With no condition the standard ignores the body's, and onnxruntime does not.
            require(condition or (again.is_const and again.value.all()))
            following = [count + 1, *results[: len(carried)]]
            return Pass(goes_on(following[0], again), following, results[len(carried) :])

        zero, true, nesting = const(0, INT64), const(True, BOOL), self.nesting
        start = goes_on(zero, condition or true)
        state = [zero, *initial]
        return loop_results(start, state, one_pass, nesting.depth, nesting.fresh, layer)[1:]


def _tensor(value: Value | None) -> Node:
    require(isinstance(value, Node))
    assert isinstance(value, Node)
    return value

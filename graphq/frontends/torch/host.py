"""Ops that graphq lacks, run by torch, and their form in a file."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphq.caching import cached_property
from graphq.errors import GraphqError
from graphq.frontends.torch import private
from graphq.frontends.torch.tensors import TORCH_DTYPES, graph_dtype, to_array, to_tensor
from graphq.frontends.torch.tracing.sizes import Inexpressible
from graphq.ir import Array, Node, Size, ops

# A file may name only public ops that check their arguments, and touch nothing but their result:
# those that torch tags as pointwise or as reductions, torch.fft and torch.special, and these.
_LOADABLE = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d addbmm addmm addmv addr affine_grid_generator alias all
    amax amin aminmax any arange arccos arcsin arctan arctan2 argmax argmin argsort argwhere
    avg_pool1d avg_pool2d avg_pool3d baddbmm batch_norm bernoulli bilinear bincount block_diag bmm
    bucketize cat cdist celu clone col2im complex conj conv1d conv2d conv3d copy corrcoef
    cosine_similarity count_nonzero cov cross cross_entropy_loss cummax cummin cumprod cumsum diag
    diag_embed diagonal diagonal_scatter diff dist div dot dropout einsum embedding embedding_bag
    expand eye flatten flip fliplr flipud floor_divide full gather grid_sampler gru gru_cell
    hamming_window hann_window hardshrink histc hstack im2col imag index index_add index_copy
    index_fill index_put index_select inner instance_norm isclose isin istft kron kthvalue l1_loss
    layer_norm linalg_cholesky linalg_cross linalg_det linalg_eigh linalg_inv linalg_matrix_exp
    linalg_matrix_norm linalg_matrix_power linalg_norm linalg_pinv linalg_qr linalg_solve linalg_svd
    linalg_svdvals linalg_vector_norm linear linspace log_sigmoid log_softmax logaddexp logcumsumexp
    logsumexp lstm lstm_cell masked_fill masked_scatter masked_select matmul max
    max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices max_unpool2d
    max_unpool3d mean median min mm mode mse_loss msort multinomial nanmean nanmedian nansum nonzero
    norm one_hot pad pairwise_distance pdist permute polar prod quantile rand rand_like randint
    randn randn_like randperm real renorm repeat_interleave reshape rnn_relu rnn_tanh roll rot90
    rrelu scaled_dot_product_attention scatter scatter_add scatter_reduce searchsorted select
    select_scatter slice slice_scatter softmax softshrink sort squeeze stack std std_mean stft sum
    take take_along_dim tensor_split tensordot to topk trace transpose tril triu unfold
    unique_consecutive unique_dim unsqueeze var var_mean view view_as_complex view_as_real vstack
    where __xor__ _conj _to_copy _unique2 _upsample_bicubic2d_aa _upsample_bilinear2d_aa
"""
_LOADABLE_ELSEWHERE = {"torchvision.nms", "torchvision.roi_align", "torchvision.deform_conv2d"}
_ENUMS = {
    str(value): value
    for value in (
        *TORCH_DTYPES.values(),
        *(torch.strided, torch.device("cpu"), torch.contiguous_format, torch.preserve_format),
        *(torch.channels_last, torch.channels_last_3d),
    )
}
_DECODERS: dict[str, Callable[[Any, Sequence[Array]], Any]] = {
    "tensor": lambda index, arrays: to_tensor(arrays[index]),
    "number": lambda index, arrays: arrays[index].item(),
    "enum": lambda name, arrays: _ENUMS[name],
    "complex": lambda parts, arrays: complex(*parts),
}


@dataclass(frozen=True)
class TorchCall:
    """An operator, such as ``aten.sort.default``, with its arguments as JSON.

    ``{"tensor": i}`` and ``{"number": i}`` stand for operand ``i``.
    """

    target: str
    arguments: str
    framework = "torch"

    @property
    def name(self) -> str:
        return self.target.rpartition(".")[0]

    @cached_property
    def _parsed(self) -> Any:
        return json.loads(self.arguments)

    @property
    def attrs(self) -> dict[str, Any]:
        """The arguments that are not operands, by torch's names for them."""
        schema = private.schema(_operator(self.target)).arguments
        args, kwargs = self._parsed
        given = {a.name: a.default_value for a in schema if a.has_default_value()}
        given |= dict(zip((a.name for a in schema), args, strict=False)) | kwargs
        plain = {name: value for name, value in given.items() if not isinstance(value, dict)}
        return {name: tuple(v) if isinstance(v, list) else v for name, v in plain.items()}

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        try:
            with torch.no_grad():
                results = self.on(lambda kind, value: _DECODERS[kind](value, arrays))
            return [to_array(result.contiguous()) for result in results]
        except Exception as error:
            raise GraphqError(
                f"torch could not run {self.name} on this input: {error}. Check that the float "
                "model takes it."
            ) from error

    def on_tensors(self, operands: Sequence[Any]) -> list[torch.Tensor]:
        """The results for operands that are tensors, with gradients."""
        return self.on(
            lambda kind, value: (
                operands[value] if kind == "tensor" else _DECODERS[kind](value, operands)
            )
        )

    def on(self, decode: Callable[[str, Any], Any]) -> list[torch.Tensor]:
        def decoded(value: Any) -> Any:
            if isinstance(value, list):
                return [decoded(item) for item in value]
            return decode(*next(iter(value.items()))) if isinstance(value, dict) else value

        args, kwargs = self._parsed
        args, kwargs = decoded(args), {key: decoded(value) for key, value in kwargs.items()}
        if self.target == "aten.lstm.input":
            _check_lstm(*args, **kwargs)
        result = _operator(self.target)(*args, **kwargs)
        return [leaf for leaf in private.tree_leaves(result) if leaf is not None]

    def dump(self) -> bytes:
        _check_loadable(self.target)
        return json.dumps([self.target, self.arguments]).encode()


def host_call(
    target: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[TorchCall, list[Node]]:
    """A call of ``target`` on arguments that hold nodes and sizes, and the operands it takes."""
    operands: list[Node] = []

    def encoded(value: Any, wants_number: bool) -> Any:
        if isinstance(value, list | tuple):
            return [encoded(item, wants_number) for item in value]
        if isinstance(value, Node | Size):
            operands.append(ops.size(value=value) if isinstance(value, Size) else value)
            number = wants_number or isinstance(value, Size)
            return {"number" if number else "tensor": len(operands) - 1}
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return {"enum": str(graph_dtype(value) if isinstance(value, torch.dtype) else value)}
        if isinstance(value, torch.device):
            return {"enum": "cpu"}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if isinstance(value, int | float | str | None):
            return value
        raise Inexpressible(f"it passes a {type(value).__name__} to {target}")

    numbers = {a.name: "Tensor" not in str(a.type) for a in private.schema(target).arguments}
    arguments = [
        [encoded(value, number) for value, number in zip(args, numbers.values(), strict=False)],
        {key: encoded(value, numbers[key]) for key, value in kwargs.items()},
    ]
    return TorchCall(str(target), json.dumps(arguments)), operands


def load_host(data: bytes) -> TorchCall:
    """The op that ``TorchCall.dump`` wrote. ``data`` is not trusted."""
    try:
        target, arguments = json.loads(data)
        args, kwargs = json.loads(arguments)
        valid = isinstance(args, list) and isinstance(kwargs, dict) and target.count(".") == 2
    except (ValueError, TypeError, AttributeError, RecursionError):
        valid = False
    if not valid:
        raise GraphqError("A torch op in this file is damaged; save the model again.")
    _check_loadable(target)
    return TorchCall(target, arguments)


def _check_lstm(x: Any, state: Any, weights: Any, biases: bool, layers: int, *options: Any) -> None:
    """torch leaves these checks to ``nn.LSTM``; the operator hands its weights to oneDNN unseen."""
    (h, c), (_, _, bidirectional, batch_first) = state, options
    directions, size, hidden = 2 if bidirectional else 1, h.shape[2], c.shape[2]
    count, batch = layers * directions, x.shape[0 if batch_first else 1]
    expected: list[tuple[int, ...]] = [(count, batch, size), (count, batch, hidden)]
    for index in range(min(count, len(weights) + 1)):
        width = x.shape[2] if index < directions else size * directions
        expected += [(4 * hidden, width), (4 * hidden, size), *[(4 * hidden,)] * 2 * bool(biases)]
        expected += [(size, hidden)] * (size != hidden)
    if x.ndim != 3 or expected != [tuple(tensor.shape) for tensor in (h, c, *weights)]:
        raise ValueError("its weights, state and input do not fit together")


def _operator(target: str) -> Any:
    namespace, name, overload = target.split(".")
    found = getattr(getattr(getattr(torch.ops, namespace, None), name, None), overload, None)
    if not isinstance(found, private.OpOverload):
        raise GraphqError(
            f"The model uses the torch op {target!r}, which is not registered; import the package "
            "that defines it first."
        )
    return found


def _check_loadable(target: str) -> None:
    namespace, name, _ = target.split(".")
    operator = _operator(target)
    if namespace == "aten":
        tags = {tag.name for tag in operator.tags}
        tagged = tags & {"pointwise", "reduction"} or name.startswith(("fft_", "special_"))
        listed = name in _LOADABLE.split() or (tagged and name[0] != "_" and "backward" not in name)
        allowed = listed and private.is_dispatched(operator)
    elif module := private.custom_op_module(f"{namespace}::{name}"):
        allowed = module.partition(".")[0] != "torch"
    else:
        allowed = f"{namespace}.{name}" in _LOADABLE_ELSEWHERE
    if not allowed or private.schema(operator).is_mutable:
        raise GraphqError(
            f"A .graphq file cannot hold the torch op {target!r}, as it is not known to be safe to "
            "run from a file. Wrap it with torch.library.custom_op, or use torch.save."
        )

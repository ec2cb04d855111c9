"""Finding and reading the three forms of saved inference program."""

from __future__ import annotations

import codecs
import contextlib
import itertools
import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from graphq.errors import GraphqError
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.child import apart
from graphq.frontends.paddle.converters import CONVERTERS
from graphq.frontends.paddle.saved import legacy
from graphq.frontends.paddle.saved.parameters import read_bytes, read_parameters
from graphq.ir import UINT8, Array, TensorType

_SUFFIXES = (".json", ".pdmodel")
_FOLDER_PROGRAM = "__model__"
_FOLDER_PARAMETERS = ("__params__", "params", "__variables__")
_UNSAVED = "__non_persistable"
_SAVE_AGAIN = (
    "give a program written by paddle.jit.save or paddle.static.save_inference_model, or a file "
    "whose name ends in .onnx"
)


@dataclass(frozen=True)
class Source:
    """A PIR or a protobuf program, its parameters' values, and what to call it in a message."""

    program: Any
    parameters: Mapping[str, Array]
    label: str
    files: tuple[Path, ...] = ()

    @property
    def is_legacy(self) -> bool:
        return not isinstance(self.program, paddle.pir.Program)


def program_file(path: str | os.PathLike[str]) -> Path:
    """The program that a file, a prefix or a folder stands for."""
    path = Path(path)
    if path.suffix == ".pdiparams":
        path = path.with_suffix("")
    elif path.is_file():
        return path
    for suffix in _SUFFIXES:
        if (file := Path(f"{path}{suffix}")).is_file():
            return file
    if not path.is_dir():
        raise GraphqError(f"There is no Paddle program at {path}; {_SAVE_AGAIN}.")
    pir_files = [file for file in path.glob("*.json") if _is_pir(file)]
    # A folder may hold one model in both formats.
    found = {file.stem: file for file in (*path.glob("*.pdmodel"), *pir_files)}
    found = found or {file.name: file for file in path.glob(_FOLDER_PROGRAM)}
    if len(found) != 1:
        names = ", ".join(sorted(file.name for file in found.values())) or "none"
        raise GraphqError(
            f"The folder {path} must hold one .json, .pdmodel or __model__ program, and has "
            f"{names}; name the program's file, or the .onnx file."
        )
    return found.popitem()[1]


def _is_pir(file: Path) -> bool:
    """A model's folder often holds other JSON, such as its configuration."""
    if file.with_suffix(".pdiparams").is_file():
        return True
    return file.is_file() and b'"base_code"' in read_bytes(file)[:200]


def _parameter_file(file: Path) -> Path | None:
    """None where each parameter has a file of its own."""
    if file.suffix in _SUFFIXES:
        return file.with_suffix(".pdiparams")
    return next(filter(Path.is_file, map(file.with_name, _FOLDER_PARAMETERS)), None)


def source_files(path: str | os.PathLike[str]) -> list[Path]:
    """The program's file and, if its parameters are in one file, that too."""
    file = program_file(path)
    return [found for found in (file, _parameter_file(file)) if found and found.exists()]


def read_saved(path: str | os.PathLike[str]) -> Source:
    file = program_file(path)
    data = read_bytes(file)
    expected: Mapping[str, TensorType | None]
    if file.suffix == ".json":
        program = from_json(data, str(file), is_foreign=True)
        expected = {name: _declared(value) for name, value in parameter_values(program).items()}
    else:
        expected = legacy.stored_types(program := _from_protobuf(data, str(file)))
    # A recurrent layer declares an empty state for its dropout, which no file holds.
    parameters = {name: np.zeros(0, UINT8) for name in expected if name.endswith(_UNSAVED)}
    expected = {name: declared for name, declared in expected.items() if name not in parameters}
    if combined := _parameter_file(file):
        parameters |= read_parameters(combined, expected) if expected else {}
        return Source(program, parameters, str(file), (file.resolve(), combined.resolve()))
    for name, declared in expected.items():
        if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
            raise GraphqError(f"{file} names a parameter outside its folder: {name!r}.")
        parameters.update(read_parameters(file.parent / name, {name: declared}))
    return Source(program, parameters, str(file), (file.resolve(),))


def parameter_values(program: Any) -> dict[str, Any]:
    """The values in a PIR program that come from its parameter file, by name."""
    found = {}
    for op in program.global_block().ops:
        if op.name() == "builtin.parameter":
            found[op.attrs()["parameter_name"]] = op.result(0)
        elif op.name() == "pd_op.data" and op.result(0).persistable:
            found[op.attrs()["name"]] = op.result(0)
    return found


def _declared(value: Any) -> TensorType:
    return TensorType(pir.numpy_dtype(value.dtype), tuple(value.shape))


def deserialized(data: bytes) -> Any:
    program = paddle.pir.Program()
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, "program.json")).write_bytes(data)
        core.deserialize_pir_program(str(copy), program)
    return program


def _try_reading(data: bytes) -> None:
    """All that the tracer asks of a program. Any error that is no crash comes up again there."""
    with contextlib.suppress(Exception):
        program = deserialized(data)
        for op in itertools.chain(*map(pir.nested, program.global_block().ops)):
            if op.name() and not op.num_regions() and not op.name().startswith("cf."):
                op.attrs()
            for value in filter(pir.is_given, op.results()):
                _ = value.is_dense_tensor_type() and value.shape


def from_json(data: bytes, label: str, is_foreign: bool = False) -> Any:
    """A program that ``is_foreign`` is first read in another process."""
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        document = json.loads(data)
        is_program = document["base_code"]["magic"] == "pir" and _is_wired(document["program"], {0})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        is_program = False
    if not is_program:
        raise GraphqError(f"{label} is not a Paddle program, or is damaged; {_SAVE_AGAIN}.")
    try:
        if is_foreign:
            apart(_try_reading, data)
        program = deserialized(data)
    except Exception as error:
        raise GraphqError(f"Paddle cannot read {label}: {pir.summary(error)}.") from error
    for op in itertools.chain(*map(pir.nested, program.global_block().ops)):
        if not op.name():
            raise GraphqError(
                f"{label} has an op that this Paddle does not know; load any custom ops first, "
                "or use the version of Paddle that saved it."
            )
        # Asking a control-flow op for its attributes crashes.
        is_plain = op.name().startswith("pd_op.") and pir.short_name(op) in CONVERTERS
        names = op.get_attr_names() if is_plain else ()
        if missing := [name for name in names if not op.has_attr(name)]:
            raise GraphqError(
                f"{label} is damaged: {op.name()} has no {missing[0]}; {_SAVE_AGAIN}."
            )
    return program


def _is_wired(owner: Any, outer: set[int]) -> bool:
    """Whether each op reads only values that exist. Paddle would follow a null pointer."""
    for block in (block for region in owner.get("regions", ()) for block in region["blocks"]):
        known = outer | {value["#"] for value in (*block["args"], *block.get("keyword_args", ()))}
        for op in block["ops"]:
            if any(value["%"] not in known for value in op.get("I", ())):
                return False
            if not _is_wired(op, known):
                return False
            known.update(value["%"] for value in ([op["O"]] if op["#"] == "p" else op["O"]))
    return True


def _from_protobuf(data: bytes, label: str) -> Any:
    if (program := legacy.parsed(data)) is None:
        raise GraphqError(f"{label} is not a Paddle program, or is damaged; {_SAVE_AGAIN}.")
    return program


def read_live(program: Any) -> Source:
    """A static Program, with the parameters that the current scope holds for it."""
    if isinstance(program, paddle.pir.Program):
        names = list(parameter_values(program))
    else:
        program = _from_protobuf(program.desc.serialize_to_string(), "the Program")
        legacy.add_ends(program)
        names = list(legacy.stored_types(program))
    parameters = {}
    for name in names:
        variable = paddle.static.global_scope().find_var(name)
        if variable is None or not variable.get_tensor()._is_initialized():
            raise GraphqError(
                f"The parameter {name!r} has no value; run the startup program or load the "
                "parameters first, and stay inside their scope_guard."
            )
        parameters[name] = variable.get_tensor().__array__()
    return Source(program, parameters, "the Program")

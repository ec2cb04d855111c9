"""From the text of functions to their addresses in this process."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llvmlite import binding as llvm

from graphq.errors import GraphqError
from graphq.lowering.jit.cache import CodeCache
from graphq.lowering.jit.function import NAME
from graphq.lowering.jit.ownership import Owner, with_owner
from graphq.lowering.jit.targets import Target, host_features
from graphq.version import __version__

# The names of the compiler's own helpers. llvmlite's linker aborts on a call out of the code.
_LIBRARY_CALL = re.compile(rb"\0_?(__[a-z]{3,}[dst][if][0-9]?|mem(?:cpy|move|set))\0")


def _cpu(target: Target) -> tuple[str, str]:
    """LLVM's name for the CPU, and its features."""
    features = dict.fromkeys(target.needs, True) if target.cpu else dict(host_features())
    features.update(dict.fromkeys(target.tuning, True))
    listed = ",".join("-+"[has] + name for name, has in sorted(features.items()))
    return target.cpu or llvm.get_host_cpu_name(), listed


def machine(cpu: str, features: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_default_triple().create_target_machine(
        cpu, features, opt=2, reloc="pic", codemodel="small", jit=True
    )


def optimised(source: str, target_machine: Any, own: Owner | None = None) -> Any:
    """Kernels are written in their final form, so they only need their variables in registers.

    Without an owner the module is in LLVM's global context, which is never freed and only grows.
    """
    context = own(llvm.create_context()) if own else llvm.get_global_context()
    own = own or Owner()
    module = own(llvm.parse_assembly(source, context))
    module.triple, module.data_layout = target_machine.triple, str(own(target_machine.target_data))
    module.verify()
    options = own(llvm.create_pipeline_tuning_options(2))
    builder = own(llvm.create_pass_builder(target_machine, options))
    passes = own(llvm.create_new_module_pass_manager())
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    passes.run(module, builder)
    return module


def _compiled(source: str, cpu: tuple[str, str], own: Owner) -> bytes:
    target_machine = own(machine(*cpu))
    code: bytes = target_machine.emit_object(optimised(source, target_machine, own))
    if call := _LIBRARY_CALL.search(code):
        raise GraphqError(
            f"A generated kernel would call {call[1].decode()}, which cannot be linked. Please "
            "report this with the model; GRAPHQ_TARGET=generic may avoid it."
        )
    return code


def _linked(
    objects: Mapping[str, bytes], cpu: tuple[str, str], own: Owner
) -> tuple[dict[str, int], object]:
    """The address of each function, and what keeps them in memory."""
    # The engine takes over the machine, the empty module, and what each object file holds. Its
    # memory manager keeps code and constants together.
    target_machine, empty = own(machine(*cpu)), own(llvm.parse_assembly(""))
    engine = own(llvm.create_mcjit_compiler(empty, target_machine, use_lmm=True))
    for code in objects.values():
        engine.add_object_file(own(llvm.ObjectFileRef.from_data(code)))
    engine.finalize_object()
    return {name: engine.get_function_address(name) for name in objects}, own.handed_over()


class Library:
    """Functions in machine code, which lasts as long as this object."""

    def __init__(self, sources: Sequence[str], target: Target) -> None:
        cpu, triple = with_owner(lambda _: (_cpu(target), llvm.get_default_triple()))
        built_by = repr((__version__, llvm.llvm_version_info, triple, cpu))
        names = {
            source: "k" + hashlib.sha256((built_by + source).encode()).hexdigest()[:40]
            for source in sources
        }
        cache, objects = CodeCache(), {}
        for source, name in names.items():
            if (code := cache.get(name)) is None:
                named = source.replace(NAME, f"@{name}")
                code = with_owner(functools.partial(_compiled, named, cpu))
                cache.put(name, code)
            objects[name] = code
        cache.trim()
        found, self._memory = with_owner(functools.partial(_linked, objects, cpu))
        self.addresses = [found[names[source]] for source in sources]

    def function(self, number: int, arity: int) -> Callable[..., int]:
        """One of the functions, which keeps the code alive. It runs without the GIL."""
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arity)
        function = signature(self.addresses[number])
        vars(function)["library"] = self
        return function

"""From the text of functions to machine code."""

from __future__ import annotations

import functools
import hashlib
import sys
from collections.abc import Sequence
from typing import Any

from llvmlite import binding as llvm

from graphq.lowering.cache import Cache
from graphq.lowering.jit.linker import linked
from graphq.lowering.jit.ownership import Owner, with_owner
from graphq.lowering.jit.targets import Target, host_features, is_x86
from graphq.lowering.runtime.code import LoadedCode, MachineCode
from graphq.version import __version__


def _cpu(target: Target) -> tuple[str, str]:
    """LLVM's name for the CPU, and its features."""
    features = dict.fromkeys(target.needs, True) if target.cpu else dict(host_features())
    features.update(dict.fromkeys(target.tuning, True))
    if sys.platform == "darwin" and not is_x86():
        features["reserve-x18"] = True  # the system's own register
    listed = ",".join("-+"[has] + name for name, has in sorted(features.items()))
    return target.cpu or llvm.get_host_cpu_name(), listed


def host_cpu() -> object:
    return with_owner(lambda _: (llvm.get_host_cpu_name(), host_features()))


def _triple() -> str:
    """ELF on every system, as a kernel calls nothing and is linked by ``linker.py``."""
    return f"{'x86_64' if is_x86() else 'aarch64'}-unknown-linux-gnu"


def _machine(cpu: str, features: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(_triple()).create_target_machine(
        cpu, features, opt=2, reloc="pic", codemodel="small"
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
    target_machine = own(_machine(*cpu))
    code: bytes = target_machine.emit_object(optimised(source, target_machine, own))
    return code


def machine_code(sources: Sequence[str], target: Target) -> MachineCode:
    """With an entry for each of ``sources``."""
    cpu = with_owner(lambda _: _cpu(target))
    built_by = repr((__version__, llvm.llvm_version_info, _triple(), cpu))
    cache, objects = Cache("code"), []
    for source in sources:
        key = hashlib.sha256((built_by + source).encode()).hexdigest()
        if cached := cache.get(key):
            objects.append(bytes(cached[0]))
        else:
            objects.append(with_owner(functools.partial(_compiled, source, cpu)))
            cache.put(key, objects[-1:])
    cache.trim()
    return linked(objects)


class Library(LoadedCode):
    """Functions that are compiled to be called at once."""

    def __init__(self, sources: Sequence[str], target: Target) -> None:
        super().__init__(machine_code(sources, target))

"""From the text of functions to their addresses in this process."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

from llvmlite import binding as llvm

from graphq.lowering.jit.cache import CodeCache
from graphq.lowering.jit.function import NAME
from graphq.lowering.jit.targets import Target, host_features
from graphq.version import __version__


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


def optimised(source: str, target_machine: Any) -> Any:
    """Kernels are written in their final form, so they only need their variables in registers."""
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = target_machine.triple, str(target_machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    options = llvm.create_pipeline_tuning_options(2)
    passes.run(module, llvm.create_pass_builder(target_machine, options))
    return module


class Library:
    """Functions in machine code, which lasts as long as this object."""

    def __init__(self, sources: Sequence[str], target: Target) -> None:
        cpu = _cpu(target)
        built_by = repr((__version__, llvm.llvm_version_info, cpu))
        names = {
            source: "k" + hashlib.sha256((built_by + source).encode()).hexdigest()[:40]
            for source in sources
        }
        target_machine, cache = machine(*cpu), CodeCache()
        # The engine takes the machine over. Its memory manager keeps code and constants together.
        empty = llvm.parse_assembly("", llvm.create_context())
        self._engine = llvm.create_mcjit_compiler(empty, target_machine, use_lmm=True)
        for source, name in names.items():
            if (code := cache.get(name)) is None:
                module = optimised(source.replace(NAME, f"@{name}"), target_machine)
                code = target_machine.emit_object(module)
                cache.put(name, code)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        cache.trim()
        self._engine.finalize_object()
        self.addresses: list[int] = [self._engine.get_function_address(names[s]) for s in sources]

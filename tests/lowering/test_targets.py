import re

import pytest
from llvmlite import binding as llvm

from graphq.errors import GraphqError
from graphq.ir import ops
from graphq.lowering.jit import compiler, targets
from graphq.lowering.kernels import generated
from graphq.lowering.plan.fusion import fused
from graphq.lowering.plan.simplify import simplified
from tests.support.processes import run_script


@pytest.fixture
def pretend(monkeypatch):
    def on(machine, core="generic", dot=True):
        monkeypatch.setattr("platform.machine", lambda: machine)
        monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: core)
        monkeypatch.setitem(targets.__cpu_features__, "ASIMDDP", dot)
        for module in (targets, compiler):
            monkeypatch.setattr(module, "host_features", uncached)

    uncached = targets.host_features.__wrapped__
    return on


@pytest.mark.parametrize("machine", ["aarch64", "arm64"])
@pytest.mark.parametrize(("dot", "best"), [(True, "neon"), (False, "generic")])
def test_arm_has_its_dot_product_where_the_system_says_so(pretend, machine, dot, best):
    pretend(machine, dot=dot)
    assert targets.supported()[0].name == best


@pytest.mark.parametrize("core", ["neoverse-v1", "neoverse-v2", "a64fx", "apple-m4"])
@pytest.mark.parametrize("dot", [True, False])
def test_arm_code_has_only_what_the_system_has(pretend, draft, core, dot):
    pretend("aarch64", core, dot)
    target = targets.supported()[0]
    x = ops.dequantize(draft.bytes(5, 20, free=(0,)), *draft.parameters())
    y = ops.linear(x, draft.int8_weight((12, 20)), draft.normal(12))
    z = draft.floats(7, 9, free=(0, 1))
    groups, *_ = fused(simplified(draft.graph(y, z * z)), False)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    arm = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine(*compiler._cpu(target))
    sources = [generated(group, target).source for group in groups]
    text = "".join(arm.emit_assembly(compiler.optimised(source, arm)) for source in sources)
    assert not re.findall(r"\b[zp]\d+[./]", text)
    assert bool(re.search(r"\b[su]dot\b", text)) == dot


def test_another_architecture_is_named(pretend):
    pretend("riscv64")
    with pytest.raises(GraphqError, match="no kernels for riscv64"):
        targets.chosen()


def test_importing_on_windows_says_what_to_use():
    script = """
        import sys
        sys.platform = "win32"
        try:
            import graphq
        except ImportError as error:
            print(error)
    """
    assert re.search("Windows is not supported.*WSL", run_script(script, prelude=""))

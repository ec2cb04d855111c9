import re
from types import SimpleNamespace

import pytest
from llvmlite import binding as llvm

from graphq.errors import GraphqError
from graphq.ir import ops
from graphq.lowering.fingerprint import fingerprint
from graphq.lowering.jit import compiler, targets
from graphq.lowering.kernels import generated
from graphq.lowering.plan.fusion import fused
from graphq.lowering.plan.simplify import simplified
from graphq.lowering.runtime import arm
from tests.support.processes import run_script


def libc(i8mm):
    """Linux sets one bit among others. macOS has no such name before its version 12."""

    def getauxval(entry):
        return {26: 0xDFFF | bool(i8mm) << 13}[entry.value]

    def sysctlbyname(name, answer, *_):
        if i8mm is None or name != b"hw.optional.arm.FEAT_I8MM":
            return -1
        answer[0] = i8mm
        return 0

    return SimpleNamespace(getauxval=getauxval, sysctlbyname=sysctlbyname)


@pytest.fixture
def pretend(monkeypatch):
    def on(machine, core="generic", dot=True, i8mm=False):
        system = "darwin" if machine == "arm64" else "linux"
        monkeypatch.setattr("platform.machine", lambda: machine)
        monkeypatch.setattr(arm, "sys", SimpleNamespace(platform=system))
        monkeypatch.setattr(arm, "_LIBC", libc(i8mm))
        monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: core)
        monkeypatch.setitem(arm.__cpu_features__, "ASIMDDP", dot)
        for module in (targets, compiler):
            monkeypatch.setattr(module, "host_features", uncached)

    uncached = targets.host_features.__wrapped__
    return on


@pytest.mark.parametrize("machine", ["aarch64", "arm64"])
@pytest.mark.parametrize(
    ("dot", "i8mm", "best"),
    [(True, True, "i8mm"), (True, False, "neon"), (True, None, "neon"), (False, False, "generic")],
)
def test_arm_has_its_products_where_the_system_says_so(pretend, machine, dot, i8mm, best):
    pretend(machine, dot=dot, i8mm=i8mm)
    assert targets.supported()[0].name == best


def test_code_with_the_matrix_instruction_is_cached_apart(pretend):
    pretend("aarch64", i8mm=True)
    with_it = fingerprint()
    pretend("aarch64", i8mm=False)
    assert fingerprint() != with_it


def arm_assembly(graph):
    """For the best target of the CPU that is pretended."""
    target, (groups, *_) = targets.supported()[0], fused(simplified(graph), False)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    cpu = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine(*compiler._cpu(target))
    sources = [kernel.source for kernel in generated(groups, target)]
    return "".join(cpu.emit_assembly(compiler.optimised(source, cpu)) for source in sources)


def linear(draft, inputs, outputs):
    x = ops.dequantize(draft.bytes(5, inputs, free=(0,)), *draft.parameters())
    return ops.linear(x, draft.int8_weight((outputs, inputs)), draft.normal(outputs))


@pytest.mark.parametrize("core", ["neoverse-v1", "neoverse-v2", "a64fx", "apple-m4"])
@pytest.mark.parametrize("products", [set(), {"sdot"}, {"usdot", "usmmla"}], ids=len)
def test_arm_code_has_only_what_the_system_has(pretend, draft, core, products):
    pretend("aarch64", core, bool(products), "usmmla" in products)
    y, z = linear(draft, 20, 12), draft.floats(7, 9, free=(0, 1))
    text = arm_assembly(draft.graph(y, z * z))
    assert not re.findall(r"\b[zp]\d+[./]", text)
    assert set(re.findall(r"\b[su]+(?:dot|mmla)\b", text)) == products


@pytest.mark.parametrize("outputs", [12, 20, 256])
def test_the_matrix_instructions_loop_stays_in_registers(pretend, draft, outputs):
    pretend("aarch64", "neoverse-v2", i8mm=True)
    blocks = arm_assembly(draft.graph(linear(draft, 512, outputs))).split("\n.LBB")
    loops = [block.partition("\tb.")[0] for block in blocks if "usmmla" in block]
    assert min(loop.count("usmmla") for loop in loops) >= 20
    assert not re.findall(r"\bsp\b|\tst", "".join(loops))


def test_channels_that_fill_three_vectors_are_not_taken_apart(pretend, draft):
    pretend("aarch64", "neoverse-n1")
    x = draft.floats(2, 9, 12, free=(0, 1))
    assembly = arm_assembly(draft.graph(ops.reduce_max(x, axes=(1,))))
    assert not re.findall(r"\.s\[\d\]", assembly)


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

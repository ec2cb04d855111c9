import struct

import pytest
from llvmlite import binding as llvm

from graphq.lowering.jit import compiler
from graphq.lowering.jit.linker import linked
from graphq.lowering.jit.targets import TARGETS


def scaling(factor):
    """Multiplies by a number that no instruction can hold, so that it lies beside the code."""
    return f"""define i64 @generated(i64 %x) nounwind {{
        %a = sitofp i64 %x to double
        %b = fmul double %a, {factor!r}
        %c = fptosi double %b to i64
        ret i64 %c
    }}"""


FACTORS = [number + 0.123456789 for number in range(40)]


def test_each_function_finds_its_own_constants():
    library = compiler.Library(list(map(scaling, FACTORS)), TARGETS["generic"])
    found = [library.function(number, 1)(1000) for number in range(len(FACTORS))]
    assert found == [int(1000 * factor) for factor in FACTORS]


def test_arm_code_points_to_its_constants_across_pages():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    arm = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine(
        reloc="pic", codemodel="small"
    )
    code = linked(arm.emit_object(compiler.optimised(scaling(x), arm)) for x in FACTORS)
    assert len(code.image) > 4096
    for entry, factor in zip(code.entries, FACTORS, strict=True):
        words = struct.unpack_from("<6I", code.image, entry)
        [adrp] = [word for word in words if word & 0x9F000000 == 0x90000000]
        [load] = [word for word in words if word & 0xFFC00000 == 0xFD400000]
        page = (entry >> 12) + ((adrp >> 5 & 0x7FFFF) << 2 | adrp >> 29 & 3)
        address = (page << 12) + (load >> 10 & 0xFFF) * 8
        assert struct.unpack_from("<d", code.image, address) == pytest.approx([factor], rel=1e-15)

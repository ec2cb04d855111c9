"""From a graph to an ``Executable``, and running that. The compiler is imported when needed."""

from typing import TYPE_CHECKING

from graphq.caching import lazy_names
from graphq.lowering import fingerprint  # first, so that it sees the source that is then imported
from graphq.lowering.runtime.executable import Executable
from graphq.lowering.runtime.executor import Executor
from graphq.lowering.runtime.threads import set_num_threads

if TYPE_CHECKING:
    from graphq.lowering.program import KernelInfo, Program, Timing
else:
    __getattr__ = lazy_names(
        __name__, dict.fromkeys(["KernelInfo", "Program", "Timing"], ".program")
    )

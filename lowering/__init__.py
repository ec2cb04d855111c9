"""From a graph to an ``Executable``, and running that. The compiler is imported when needed."""

from graphq.lowering import fingerprint  # first, so that it sees the source that is then imported
from graphq.lowering.program import KernelInfo, Program, Timing
from graphq.lowering.runtime.executable import Executable
from graphq.lowering.runtime.executor import Executor
from graphq.lowering.runtime.threads import set_num_threads

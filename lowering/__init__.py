"""From a graph to generated kernels, and running them."""

from graphq.lowering.program import KernelInfo, Program, Timing
from graphq.lowering.runtime.threads import set_num_threads

"""From a region's graph to fusions: the ops that each kernel computes, and where values lie."""

from graphq.lowering.plan.fusion.fuser import fused
from graphq.lowering.plan.fusion.fusions import Fusion
from graphq.lowering.plan.fusion.queries import can_be_epilogue, passed_between_kernels

"""From a region's graph to fusions: the ops that each kernel computes, and where values lie."""

from graphq.lowering.plan.fusion.fuser import fused
from graphq.lowering.plan.fusion.fusions import Fusion

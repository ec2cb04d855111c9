"""torch models in, through torch.export, and torch modules out."""

from graphq.frameworks.torch.fusion import fuse_layers
from graphq.frameworks.torch.host import load_host
from graphq.frameworks.torch.submodules import parts
from graphq.frameworks.torch.tracing import Traced, trace

"""ATen's operators in the graph's ops. Importing a family enters it in the table."""

from graphq.frontends.torch.converters import (
    attention,
    indexing,
    layers,
    movement,
    pointwise,
    products,
    quantization,
    reductions,
    selection,
    sequences,
)
from graphq.frontends.torch.converters.table import CONVERTERS, SPELLINGS, converts

"""ATen's operators in the graph's ops. Importing a family enters it in the table."""

from graphq.frameworks.torch.aten import (
    attention,
    indexing,
    layers,
    movement,
    pointwise,
    products,
    quantization,
    reductions,
)
from graphq.frameworks.torch.aten.table import CONVERTERS, SPELLINGS, Unsupported, converts

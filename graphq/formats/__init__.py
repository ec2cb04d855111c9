"""Models as files: graphq's own format, ONNX and Paddle programs."""

from graphq.formats.engine import Engine
from graphq.formats.files import export, load, save

"""Models for other runtimes: ONNX and Paddle programs."""

from graphq.export.files import export

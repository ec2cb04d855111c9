"""What became of each layer: as data, as text and as one HTML page."""

from graphq.report.gather import outline, report
from graphq.report.model import Kernel, Layer, Report

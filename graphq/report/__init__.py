"""What became of each layer: as data, as text and as one HTML page."""

from graphq.report.figures import Kernel, Layer
from graphq.report.gather import report
from graphq.report.views import Report

"""The report as the user gets it: its figures, which show themselves as text or as a page."""

from __future__ import annotations

import html
import os
from pathlib import Path

from graphq.errors import GraphqError
from graphq.report.figures import Figures
from graphq.report.text import report_text


class Report(Figures):
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one HTML page that needs no other file and runs no script."""
        page = self._page().encode(errors="backslashreplace")
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_bytes(page)
        except OSError as error:
            raise GraphqError(f"Cannot write {path}: {error.strerror}.") from error

    def __repr__(self) -> str:
        return report_text(self)

    def _repr_html_(self) -> str:
        """In a frame, so that the page's styles and the notebook's stay apart."""
        style = "width:100%;height:80vh;border:0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self._page())}"></iframe>'

    def _page(self) -> str:
        from graphq.report.page import report_page  # jinja2 is slow to import

        return report_page(self)

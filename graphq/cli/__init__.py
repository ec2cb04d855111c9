"""The ``graphq`` command. docs/cli.md is its reference."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

from graphq.cli.commands import command
from graphq.errors import GraphqError
from graphq.report.text import printable

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """A failure is one line on standard error, where click would also print the usage."""
    warnings.filterwarnings("ignore", "No ccache found")  # from `import paddle`, and no fault
    try:
        sys.exit(command.main(arguments, "graphq", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except (GraphqError, OSError) as error:
        _fail(str(error), 1)
    except MemoryError:
        _fail("There is not enough memory; use smaller inputs.", 1)
    except click.Abort:
        _fail("Interrupted.", _INTERRUPTED)


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"graphq: error: {printable(' '.join(message.split()))}", err=True)
    sys.exit(status)

"""The `nnkiln` command. `app` parses the options and makes one call, and `views` prints it."""

import sys

from ..runtime.errors import Error, require_linux


def main() -> None:
    try:
        require_linux()
    except Error as error:
        sys.exit(f"error: {error}")
    from .app import app  # here, so that the Python calls do without Typer and Rich

    app(prog_name="nnkiln")

"""The `nnkiln` command. `app` parses the options and makes one call, and `views` prints it."""

import atexit
import gc
import sys

from ..runtime.errors import Error, require_linux
from ..runtime.garbage import YOUNG_OBJECTS


def main() -> None:
    try:
        require_linux()
    except Error as error:
        sys.exit(f"error: {error}")
    gc.set_threshold(YOUNG_OBJECTS)
    atexit.register(gc.freeze)  # or the exit takes a large graph apart, object by object
    from .app import app  # here, so that the Python calls do without Typer and Rich

    app(prog_name="nnkiln")

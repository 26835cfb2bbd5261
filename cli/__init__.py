"""The `nnkiln` command. `app` parses the options and makes one call, and `views` prints it."""

import atexit
import gc
import sys

from ..runtime.errors import Error, require_linux

# Between collections. Imports and graphs make small objects that last, so Python's 700 costs a
# large model a second and frees nothing.
_YOUNG_OBJECTS = 50_000


def main() -> None:
    try:
        require_linux()
    except Error as error:
        sys.exit(f"error: {error}")
    gc.set_threshold(_YOUNG_OBJECTS)
    atexit.register(gc.freeze)  # or the exit takes a large graph apart, object by object
    from .app import app  # here, so that the Python calls do without Typer and Rich

    app(prog_name="nnkiln")

"""Says whose fault a failure in the compiler is: the model's, the machine's, or ours."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..runtime.errors import Error, InternalError
from ..targets.resources import resource_error


@contextmanager
def stage(work: str) -> Iterator[None]:
    """Let only an `Error` out of the work, which is named as in "link the library"."""
    try:
        yield
    except (Error, Warning, TimeoutError):  # the last two come of the user's filters and alarms
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            where = f" ({error.filename})" if error.filename else ""
            raise resource_error(work + where, error) from error
        if isinstance(error, MemoryError) or "std::bad_alloc" in str(error):
            raise resource_error(work, MemoryError()) from error
        raise InternalError(f"failed to {work}: {type(error).__name__}: {error}") from error

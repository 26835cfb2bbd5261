"""A session: one context, and the state that it carries from each run to the next."""

from __future__ import annotations

from .arrays import Array, Arrays
from .description import Description
from .errors import Error, ReturnCode
from .running import Runner, SizedContext


class Session(Runner):
    """Comes from `Network.session`. One thread at a time may use it; a network may have many.

    A run that fails leaves the state as it was, unless its error asks for a reset.
    """

    def __init__(self, context: SizedContext, description: Description) -> None:
        self.description = description
        self.inputs = description.inputs
        self.outputs = description.outputs
        self._idle = [context]
        self._is_closed = False
        self.reset()

    def reset(self) -> None:
        """Go back to the initial state. The memory is kept for the runs to come."""
        with self._taken() as context:
            context.inputs = None  # the outputs' shapes may have followed the state's
            if self.description.states:
                context.begin_session()

    def close(self) -> None:
        """Free the state, once any run in another thread has ended."""
        self._is_closed = True
        super().close()

    def _collect(self, context: SizedContext, outputs: Arrays | None, arrays: list[Array]) -> None:
        try:
            super()._collect(context, outputs, arrays)
        except Error as error:
            if not self.description.states:
                raise
            message = f"{error}. The state has taken this run in, so the session needs a reset"
            raise Error(message, error.code) from None

    def _new_context(self) -> SizedContext:
        if self._is_closed:
            raise Error("the session is closed; open another", ReturnCode.OPERATION_FORBIDDEN)
        raise Error(
            "another thread is using this session; give each thread one of its own",
            ReturnCode.OPERATION_FORBIDDEN,
        )

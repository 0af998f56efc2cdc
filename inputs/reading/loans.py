"""Python objects that Arrow's threads hold.

Such a thread needs the interpreter to let go of one. If Python has begun to exit by then, the process aborts.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa

_PATIENCE = 1.0
"""Seconds. A traceback may hold an object for longer, which does no harm."""


@contextmanager
def loans() -> Iterator[Callable[[Any], Any]]:
    """Gives `lend`, for objects that nothing else refers to. The block ends once Arrow has let go of them."""
    returns: list[threading.Event] = []

    def lend(thing: Any) -> Any:
        returned = threading.Event()
        weakref.finalize(thing, returned.set)
        returns.append(returned)
        return thing

    try:
        yield lend
    finally:
        for returned in returns:
            returned.wait(_PATIENCE)


def copying(stream: IO[bytes]) -> pa.NativeFile:
    """The stream behind a buffer of Arrow's, so that Arrow copies each block and holds none of Python's bytes."""
    return pa.input_stream(stream, compression=None, buffer_size=1 << 16)

"""Arrow and Python split rows at one ASCII character. Any other separator is swapped for such a one."""

import io
from typing import IO, Any

from dinrec.inputs.errors import UserError
from dinrec.inputs.reading.chunk import MAX_ROW_BYTES

_STAND_IN = "\x1f"


def delimiter_for(separator: str) -> str:
    return separator if len(separator) == 1 and "\0" < separator < "\x7f" else _STAND_IN


class Swapped(io.RawIOBase):
    """A file's text as UTF-8, with the stand-in for each separator."""

    def __init__(self, stream: IO[bytes], path: str, separator: str, encoding: str) -> None:
        self._text = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")
        self._path, self._separator = path, separator
        self._ready = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._ready.readinto(buffer):
            return size
        lines = self._text.read(MAX_ROW_BYTES) + self._text.readline(MAX_ROW_BYTES)
        if _STAND_IN in lines:
            raise UserError(f"{self._path}: has the character U+001F, which can't stand beside {self._separator!r}")
        self._ready = io.BytesIO(lines.replace(self._separator, _STAND_IN).encode(errors="surrogateescape"))
        return self._ready.readinto(buffer)

"""Whether 1.250 is a fraction or 1250. Rows that can't tell take the mark that their file, or else their job, shows."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from threading import Lock

import pyarrow as pa
import pyarrow.compute as pc

from dinrec.inputs.config import SourceConfig
from dinrec.inputs.errors import UserError
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.files import File, InMemory, find, is_url
from dinrec.inputs.reading.spelling import TWO_WAYS, Misspelt, first

_GLANCE = 200


class DecimalMarks:
    """`read` gives one column of one file."""

    def __init__(
        self,
        files: Sequence[File | InMemory],
        options: SourceConfig,
        read: Callable[[File | InMemory, str], Iterable[Chunk]],
    ) -> None:
        self._files, self._options, self._read = files, options, read
        self._shown: dict[tuple[str, str], str | None] = {}
        self._lock = Lock()

    def settle(self, file: File | InMemory, semicolons: bool, column: str, text: pa.Array) -> str | None:
        """The mark for these values of `file`, or None where they need no help or nothing helps."""
        if pc.all(pc.ascii_is_decimal(text)).as_py() or _mark_of(text[:_GLANCE]):
            return None
        at = first(pc.match_substring_regex(text, TWO_WAYS))
        if at is None or _mark_of(text):
            return None
        with self._lock:
            if own := self._shown_by(file, column):
                return own
            marks = {self._shown_by(other, column) for other in (*self._files, *self._job_files())} - {None}
        # Spreadsheets put semicolons between columns where the comma is the decimal mark.
        if len(marks) > 1 or (semicolons and not marks):
            raise Misspelt(at, f'{text[at].as_py()!r} could be thousands or a fraction; set decimal = "." or ","')
        return next(iter(marks), None)

    def _shown_by(self, file: File | InMemory, column: str) -> str | None:
        key = file.name, column
        if key not in self._shown:
            self._shown[key] = None
            with suppress(UserError):  # the file may not have this column
                for chunk in self._read(file, column):
                    values = chunk.rows[column]
                    if not (pa.types.is_string(values.type) or pa.types.is_large_string(values.type)):
                        break
                    if mark := _mark_of(values):
                        self._shown[key] = mark
                        break
        return self._shown[key]

    def _job_files(self) -> list[File]:
        patterns = [pattern for paths in self._options.paths().values() for pattern in paths]
        with suppress(UserError):  # a model outlives its files, and an export names none
            return find([pattern for pattern in patterns if pattern.startswith("/") or is_url(pattern)])
        return []


def _mark_of(text: pa.Array) -> str | None:
    """The decimal mark of the first number that can be read only one way."""
    marked = pc.match_substring_regex(text, r"^[^\pL]*[.,]\d+(e[-+]?\d+)?\s*$")
    at = first(pc.and_not(marked, pc.match_substring_regex(text, TWO_WAYS)))
    if at is None:
        return None
    number = text[at].as_py()
    last, other = (".", ",") if number.rfind(".") > number.rfind(",") else (",", ".")
    return other if number.count(last) > 1 else last

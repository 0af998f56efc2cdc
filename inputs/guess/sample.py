"""The first rows of a table, and the account of what becomes of each column."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

from dinrec.inputs.config import SourceConfig
from dinrec.inputs.errors import UserError
from dinrec.inputs.guess.column import Column
from dinrec.inputs.reading.chunk import simplified
from dinrec.inputs.reading.files import File
from dinrec.inputs.reading.stream import opened, read

_ROWS = 20_000


class Sample:
    """Every column begins in `rest`, and leaves it with a role or with a reason."""

    def __init__(self, files: Sequence[File], options: SourceConfig) -> None:
        self.files, self.options = files, options
        header = header_of(files[0], options)
        self.has_header = header[:1] != ["column_1"] and not options.columns
        self.has_names = self.has_header or bool(options.columns)
        self.header = header
        names = [name for name in dict.fromkeys([*header, *files[0].partitions]) if name]
        chunks = (chunk for chunk in read(files, names, options) if len(chunk.rows))
        first = next(chunks, None)
        if first is None:
            raise UserError(f"{files[0].name} has no rows")
        self.path, self.rows = first.path, min(len(first.rows), _ROWS)
        self.whole = len(first.rows) <= _ROWS and len(files) == 1 and next(chunks, None) is None
        self.columns = {name: Column(name, first.piece(0, _ROWS)) for name in names}
        self.rest = list(self.columns.values())
        self.reasons: dict[str, str] = {}

    def take(self, column: Column | None) -> Column | None:
        """Give the column a role."""
        self.rest = [other for other in self.rest if other is not column]
        return column

    def leave_out(self, column: Column, reason: str) -> None:
        self.take(column)
        self.reasons[column.name] = reason

    def named(self, name: str, flag: str) -> Column:
        for column in (self.columns.get(name), *self.columns.values()):
            if column and simplified(column.name) == simplified(name):
                return column
        near = get_close_matches(name, list(self.columns), 1)
        hint = f"did you mean {near[0]!r}?" if near else f"there are {', '.join(self.columns)}"
        raise UserError(f"{flag}: there is no column {name!r}; {hint}")

    def claim(self, name: str | None, flag: str) -> Column | None:
        """Take the column that a flag names, if it was given."""
        if name is None:
            return None
        column = self.named(name, flag)
        if column not in self.rest:
            raise UserError(f"{flag}: another flag names {column.name!r} too")
        return self.take(column)


def header_of(file: File, options: SourceConfig) -> list[str]:
    with opened(file, options.columns or [], options) as reader:
        return reader.names


def listing(columns: Sequence[Column]) -> str:
    return ", ".join(column.name for column in columns)


def undecided(what: str, flag: str, candidates: Sequence[Column], otherwise: str = "") -> UserError:
    among = f", perhaps one of {listing(candidates)}" if candidates else ""
    return UserError(f"can't tell {what}; name it with {flag}{among}{otherwise and '. '}{otherwise}")


@contextmanager
def way_out(advice: str) -> Iterator[None]:
    """Add what `init` offers to a reader's complaint."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{error}. {advice}") from error

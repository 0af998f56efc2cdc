"""The flags of `dinrec init`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from dinrec.inputs.config import SourceConfig
from dinrec.inputs.errors import UserError

_READING_FLAGS = {
    "separator": "--separator",
    "list_separator": "--list-separator",
    "quoting": "--quoting or --no-quoting",
    "decimal": "--decimal",
    "encoding": "--encoding",
}


@dataclass(frozen=True)
class Hints:
    """Each settles what would otherwise be guessed."""

    label: str | None = None
    user: str | None = None
    item: str | None = None
    time: str | None = None
    items: str | None = None
    histories: dict[str, str] = field(default_factory=dict)
    columns: list[str] | None = None
    no_label: bool = False
    ignore: list[str] = field(default_factory=list)
    separator: str | None = None
    list_separator: str | None = None
    quoting: bool | None = None
    decimal: str | None = None
    encoding: str | None = None

    @property
    def reading(self) -> dict[str, Any]:
        """The job's keys that say how its files are read."""
        return {key: getattr(self, key) for key in _READING_FLAGS if getattr(self, key) is not None}

    @property
    def source(self) -> SourceConfig:
        try:
            return SourceConfig(columns=self.columns, **self.reading)
        except ValidationError as error:
            first = error.errors()[0]
            problem = first["msg"].removeprefix("Value error, ")
            raise UserError(f"{_READING_FLAGS[str(first['loc'][0])]}: {problem}") from None


@contextmanager
def naming_flags() -> Iterator[None]:
    """The readers advise a job's key, but there is no job yet, so their messages get the flag as well."""
    try:
        yield
    except UserError as error:
        for key, flag in _READING_FLAGS.items():
            if re.search(rf"\b[Ss]et `?{key}\b", str(error)):
                raise UserError(f"{error}. For `init`, that is {flag}") from error
        raise

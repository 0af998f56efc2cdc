"""A job's text, line by line, and the choices that the user made for it."""

import re
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

import tomli_w

from dinrec.inputs.errors import UserError
from dinrec.inputs.guess.profile import Column
from dinrec.inputs.reading.chunk import simplified


@dataclass(frozen=True)
class Hints:
    """The flags of `dinrec init`. Each settles what would otherwise be guessed."""

    label: str | None = None
    user: str | None = None
    item: str | None = None
    time: str | None = None
    items: str | None = None
    histories: dict[str, str] = field(default_factory=dict)
    columns: list[str] | None = None


class Draft:
    def __init__(self, title: str) -> None:
        self._lines = [_comment(title)]

    def section(self, name: str) -> None:
        self._lines += ["", f"[{name}]"]

    def set(self, key: str, value: Any, comment: str = "") -> None:
        self._lines.append(f"{_key(key)} = {_value(value)}  {_comment(comment)}".rstrip(" #"))

    def note(self, comment: str) -> None:
        self._lines.append(_comment(comment))

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"


def chosen(columns: dict[str, Column], name: str | None, flag: str) -> Column | None:
    """The column that a flag names, if it was given."""
    return None if name is None else named(columns, name, flag)


def named(columns: dict[str, Column], name: str, flag: str) -> Column:
    for column in (columns.get(name), *columns.values()):
        if column and simplified(column.name) == simplified(name):
            return column
    near = get_close_matches(name, list(columns), 1)
    hint = f"did you mean {near[0]!r}?" if near else f"there are {', '.join(columns)}"
    raise UserError(f"{flag}: there is no column {name!r}; {hint}")


def undecided(what: str, flag: str, candidates: list[Column]) -> UserError:
    among = f", perhaps one of {', '.join(column.name for column in candidates)}" if candidates else ""
    return UserError(f"can't tell {what}; name it with {flag}{among}")


def _comment(text: str) -> str:
    return "# " + "".join(c if c.isprintable() else " " for c in text)


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _value(key)


def _value(value: Any) -> str:
    """On one line, which tomli_w does for single values only."""
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_key(key)} = {_value(item)}' for key, item in value.items())} }}"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").rstrip()

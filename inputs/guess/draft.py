"""A job's text, line by line."""

import re
from typing import Any

import tomli_w


class Draft:
    def __init__(self, title: str) -> None:
        self._lines = [_comment(title)]

    def section(self, name: str) -> None:
        self._lines += ["", f"[{name}]"]

    def set(self, key: str, value: Any, comment: str = "") -> None:
        self._lines.append(f"{_key(key)} = {_value(value)}  {_comment(comment)}".rstrip(" #"))

    def note(self, comment: str) -> None:
        self._lines.append(_comment(comment))

    def gap(self) -> None:
        self._lines.append("")

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"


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

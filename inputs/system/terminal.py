"""Users' text, made safe for a terminal."""

from rich.text import Text


def printable(text: str) -> str:
    """With each control character but the line break spelt out."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def plain(value: object) -> Text:
    """On one line, and with no markup."""
    return Text(printable(str(value)).replace("\n", "\\n"))
